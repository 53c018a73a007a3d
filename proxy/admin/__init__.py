"""What operators use: the status, requests, toggles, loading and unloading, and the page."""
