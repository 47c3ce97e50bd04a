"""The operator registry, and the private names of torch that the rest of the package needs."""
