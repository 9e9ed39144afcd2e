"""One module for each family of ops, beside its OpenCL C sources. The registry finds them."""
