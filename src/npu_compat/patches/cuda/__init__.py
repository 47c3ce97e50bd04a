"""``torch.cuda`` and the other parts of torch that name CUDA."""
