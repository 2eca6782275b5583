"""Ingot's compiler. The IR, its passes and the generation of kernels are C++; see docs/internals/compiler.md."""
