"""The source of the dashboard."""
