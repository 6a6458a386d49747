"""`hybrid.patch`: our kernels inside a model that already exists."""
