"""Causal attention over a flat row of tokens that holds many samples."""
