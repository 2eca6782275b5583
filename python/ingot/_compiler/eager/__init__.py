"""Runs the model's own Python, on the examples and on made-up calls, and compares what it gives."""
