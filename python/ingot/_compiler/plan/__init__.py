"""A plan's steps: what they are, the passes over them, and how they are written."""
