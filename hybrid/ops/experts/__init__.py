"""A mixture of experts: tokens sorted by expert, grouped products, and the sum that combines them."""
