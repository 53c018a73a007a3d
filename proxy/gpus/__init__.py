"""Readings of GPU memory. No decisions."""
