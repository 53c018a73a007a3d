"""What every other package uses: errors, JSON, the log and background tasks."""
