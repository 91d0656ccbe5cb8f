"""`check_generation`: splits a transformers model's `generate` into a check for each graph."""
