"""The back ends: what each vendor needs after the shared passes."""
