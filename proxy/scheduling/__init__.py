"""Which backend gets a request, and when."""
