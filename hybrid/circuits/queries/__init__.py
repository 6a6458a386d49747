"""A circuit's values and gradients, as ops."""
