"""The NVIDIA back end, from the gpu dialect to PTX."""
