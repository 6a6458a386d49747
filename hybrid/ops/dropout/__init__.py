"""Dropout that a seed repeats."""
