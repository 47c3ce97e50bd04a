"""Runs the recurrent layers of transformers' hybrid models on the kernels of `kernels.recurrent`."""
