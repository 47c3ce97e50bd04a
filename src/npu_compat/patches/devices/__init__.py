"""CUDA devices, wherever torch takes or reports one."""
