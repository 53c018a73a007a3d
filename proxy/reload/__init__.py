"""Keeping the config in force in step with its file, its folders and the time."""
