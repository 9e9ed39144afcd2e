"""Finding a live backend's faults, by trying its kernels on torch's OpInfo samples."""
