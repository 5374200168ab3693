"""Finds norms in the graphs of `torch.compile`, and puts kernel calls in their place."""
