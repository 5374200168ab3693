"""The CPU back end, from the vector dialect to an object file for this machine."""
