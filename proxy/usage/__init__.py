"""What clients may use and what they have used: limits, their counts, and the usage file."""
