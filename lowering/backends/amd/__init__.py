"""The AMD back end, from the gpu dialect to a checked code object."""
