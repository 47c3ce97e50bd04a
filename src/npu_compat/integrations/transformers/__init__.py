"""What transformers needs beyond the torch patches."""
