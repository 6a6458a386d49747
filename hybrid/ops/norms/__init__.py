"""rms_norm, add_rms_norm and layer_norm."""
