"""From a model's entry points to their plans: covering the declared sizes and phases, and writing."""
