"""The public functions and modules, with their checks and their gradients."""
