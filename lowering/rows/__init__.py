"""The row generator, which emits any row program in the vector dialect."""
