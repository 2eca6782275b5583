"""The stages of `ingot.export`, in order: entries, reference, cover, write, validate, report."""
