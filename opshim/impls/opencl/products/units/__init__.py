"""What products, convolutions and attention on matrix units share, and their OpenCL sources."""
