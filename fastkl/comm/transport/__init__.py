"""Moves bytes between processes: channels, the links over them, and the waiting for those."""
