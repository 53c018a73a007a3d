"""Keeping what an engine has read of use to the next request, and saying why it was not."""
