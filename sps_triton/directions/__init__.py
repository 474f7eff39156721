"""The directions, which say where each weight moves. Each is one file that ends in its `DIRECTION`."""
