"""Writes each stage of a compilation to a file, and continues from a user's version of one."""
