"""Model servers and cards that need no GPU, for the demo and the tests."""
