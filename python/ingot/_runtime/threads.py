"""Which of the interpreter's threads could use a GPU."""

import threading


def count_harmless() -> int:
    """The threads that never do. tqdm leaves one behind its first bar, even a hidden one, and PyTorch makes those."""
    return sum(type(thread).__module__ == "tqdm._monitor" for thread in threading.enumerate())
