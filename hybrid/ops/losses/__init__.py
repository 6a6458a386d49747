"""cross_entropy and linear_cross_entropy."""
