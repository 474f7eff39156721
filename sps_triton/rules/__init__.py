"""The rules, which turn a step's global sums into its size. Each is one file that ends in its `RULE`."""
