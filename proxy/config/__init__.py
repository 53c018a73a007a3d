"""routes.yaml: its schema, reading it, and noticing when it is saved."""
