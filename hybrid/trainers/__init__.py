"""`hybrid.patch_trainer`: our ops and our AdamW inside a trainer of transformers or TRL."""
