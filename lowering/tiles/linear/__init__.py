"""The emitter of linear layers, with the row programs before and after their products."""
