"""Runs the model on fake tensors with symbolic sizes, and records what it does."""
