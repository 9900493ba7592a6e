"""Clipping, noise and sums of clients' updates."""
