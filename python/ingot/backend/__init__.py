"""`torch.compile(model, backend="ingot")`: PyTorch's graphs as plans on Ingot's runtime."""

from ingot import _versions

_versions.require('torch.compile(backend="ingot")')
