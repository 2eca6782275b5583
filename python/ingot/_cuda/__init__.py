"""`ingot.cuda_kernel`: CUDA C++ kernels, compiled with NVRTC."""
