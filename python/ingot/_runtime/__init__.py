"""The Python side of a loaded package: arrays, results, host functions and process groups."""
