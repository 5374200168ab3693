"""Turns code on whole chunks of a row into the code of one thread, with its reductions."""
