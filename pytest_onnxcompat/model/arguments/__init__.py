"""A model's nested arguments and results as named tensors, and what is declared about them."""
