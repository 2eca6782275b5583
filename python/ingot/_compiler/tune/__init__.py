"""Chooses among the ways to run a step by measuring them on the device."""
