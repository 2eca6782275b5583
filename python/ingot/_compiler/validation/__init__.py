"""Compares a package with the model's own Python, on the examples and on calls made from them."""
