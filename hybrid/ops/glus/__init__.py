"""swiglu and geglu."""
