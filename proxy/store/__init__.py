"""Counts that requests take and give back."""
