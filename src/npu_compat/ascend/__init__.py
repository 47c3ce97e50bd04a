"""What is true of the hardware and its software: chips, releases, limits and refused operators."""
