"""The tile generator: kernels that one wave runs on two-dimensional vectors, round `vector.contract`."""
