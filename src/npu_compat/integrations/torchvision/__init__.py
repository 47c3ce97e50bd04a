"""What torchvision needs beyond the torch patches."""
