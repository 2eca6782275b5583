"""Importing this fails clearly unless PyTorch and Triton are there, in versions that Ingot supports.

Each module that a user may import, and that needs them, imports this ahead of the others of Ingot's.
"""

from ingot._torch import versions

versions.require("this part of Ingot")
