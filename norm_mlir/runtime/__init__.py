"""Binds arrays to compiled kernels and launches them.

`function` checks a call and allocates its results. `planning` cuts the batch into launches. `executable`
packs all their arguments but the addresses into a `BoundLaunch`, which is kept for that thread and layout.
`devices` fills in the addresses and starts it, which is all that a repeated PyTorch call does.
"""
