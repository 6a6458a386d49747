"""Reductions over any dims."""
