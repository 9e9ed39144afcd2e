"""Finding a device, and the devices that opshim itself provides."""
