"""The formats that schemas are stored in, one to a module."""
