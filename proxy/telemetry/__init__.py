"""A request's Record becomes metrics, a log line and an entry in the recent requests."""
