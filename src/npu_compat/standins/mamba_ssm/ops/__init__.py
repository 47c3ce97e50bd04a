"""The kernels of mamba-ssm."""
