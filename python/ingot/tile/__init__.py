"""Triton's IR: reading it, finding what a kernel touches, and translating it for the CPU device."""
