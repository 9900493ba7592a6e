"""Experiments. They need the `recipes` extra."""
