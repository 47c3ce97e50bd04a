"""CUDA's answer from the operators that a card refuses, or computes in another form."""
