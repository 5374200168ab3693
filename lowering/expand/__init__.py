"""Expansions of arithmetic that a chip has no instruction for, which all back ends share."""
