"""One file or folder for each library that needs more than the torch patches."""
