"""`torch.compile(model, backend="ingot")`: PyTorch's graphs as plans on Ingot's runtime."""

from ingot._torch import versions

versions.require('torch.compile(backend="ingot")')
