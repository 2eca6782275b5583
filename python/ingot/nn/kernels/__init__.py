"""The Triton kernels of `ingot.nn`, each behind an `ingot.op`. They compute in fp32 and trust their arguments."""
