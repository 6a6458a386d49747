"""Probabilistic programs and Bayesian networks, compiled once and then asked by name."""
