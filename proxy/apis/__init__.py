"""What clients speak. Each API is a reader and a writer, and knows nothing of the relay."""
