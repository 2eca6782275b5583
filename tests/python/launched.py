"""What a package launches."""

from exporting import kernels, variants


def launched(folder, device):
    """For each launch of the first variant, the name of its first kernel."""
    names = [kernel["name"] for kernel in kernels(folder, device)]
    steps = (step for step in variants(folder, device)[0]["steps"] if step["op"] == "launch")
    return [next(names[way["kernel"]] for way in step["alternatives"] if "kernel" in way) for step in steps]
