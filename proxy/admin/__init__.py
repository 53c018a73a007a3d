"""What operators use: the status, steering through the config file, and the page."""
