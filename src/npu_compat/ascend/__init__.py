"""What is true of the hardware and its software: chips, releases, limits, and the private names of torch."""
