"""APIs that are turned into chat completions at the edge: a reader and a writer for each."""
