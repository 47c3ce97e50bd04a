"""What every patch stands on. Nothing here imports torch."""
