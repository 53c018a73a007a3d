"""Tool calls in a reply: making them well formed, and recovering those left as text."""
