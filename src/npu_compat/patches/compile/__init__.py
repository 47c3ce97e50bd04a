"""``torch.compile``, graph capture and TorchScript."""
