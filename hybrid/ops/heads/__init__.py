"""From the joined q, k and v projections to the heads that attention reads, and back."""
