"""Adds to each site the elementwise neighbours that its kernel can compute too."""
