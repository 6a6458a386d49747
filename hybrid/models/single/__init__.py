"""Forwards for single modules: what a call runs where the flat stack does not serve it."""
