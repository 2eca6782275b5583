"""A differential fuzzer for the compiler. `run.py` is its command."""
