"""Matrix products in FP8, and the steps that write their operands."""
