"""Bayesian and Markov networks: their files, and their circuits."""
