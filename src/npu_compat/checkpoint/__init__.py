"""Verifies and converts Hugging Face checkpoints. Only `rebuild` imports torch, and nothing needs a card."""
