"""The server's edge: connections, keys, origins, bodies and the table of routes."""
