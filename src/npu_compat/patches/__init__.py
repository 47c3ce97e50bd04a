"""One file for each area of torch."""
