"""The norm dialect: ops, verifiers, and the NumPy reference that defines what each op means."""
