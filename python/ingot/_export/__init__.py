"""`ingot.export`: runs the compiler's stages, puts the package in its place, and reports."""
