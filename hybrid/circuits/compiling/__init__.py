"""From clauses and formulas to a circuit's graph."""
