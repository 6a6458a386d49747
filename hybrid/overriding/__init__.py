"""`hybrid.override_torch`: our kernels behind torch's own ops."""
