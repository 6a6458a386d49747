"""Readers of circuit, CNF and weight files."""
