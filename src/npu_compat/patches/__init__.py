"""One folder for each area of torch."""
