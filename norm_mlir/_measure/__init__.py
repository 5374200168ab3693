"""Checks, measures and tunes kernels, for norm-bench, norm-tune, norm-run and `norm-compile --stats`.

`variants` lists the kernels, `cases` gives them shapes, `checking` compares results with the reference, and
`report` and `plot` present the figures. `timed` takes times, and `tune` searches for schedules.
"""
