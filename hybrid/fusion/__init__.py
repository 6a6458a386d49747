"""From torch code to a kernel's descriptor."""
