"""Process groups, collectives and their timeouts."""
