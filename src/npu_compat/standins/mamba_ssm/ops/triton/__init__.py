"""The kernels that mamba-ssm writes in Triton."""
