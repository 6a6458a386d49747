"""cross_entropy, and the losses of a linear head that never hold all its logits."""
