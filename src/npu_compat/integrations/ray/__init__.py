"""What Ray and Ray Train need beyond the torch patches."""
