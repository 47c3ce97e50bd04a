"""One file for each library that needs more than the torch patches."""
