"""The general matrix product."""
