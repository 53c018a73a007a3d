"""What clients speak: routes, keys, request readers and reply writers."""
