"""When a request would finish on each backend, from what earlier replies showed."""
