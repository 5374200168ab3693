"""Tells the user what was raised, and why a norm or a quantiser was not."""
