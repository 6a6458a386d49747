"""The products of LoRA, two to a launch."""
