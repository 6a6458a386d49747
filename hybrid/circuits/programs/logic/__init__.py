"""ProbLog programs: grounded by ProbLog and compiled by PySDD, each in a process of its own."""
