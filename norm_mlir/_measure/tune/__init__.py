"""The search behind norm-tune. Timing a candidate needs PyTorch, and is in `timed`."""
