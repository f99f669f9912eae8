"""The attribution benchmark: its models, its runs and its tables."""
