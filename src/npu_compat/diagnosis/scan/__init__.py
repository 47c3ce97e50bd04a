"""Reads a repository, without running it, for what the layer cannot fix."""
