"""The optimizer step: what a back end is given, and the three back ends."""
