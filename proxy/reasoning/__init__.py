"""Telling thinking from answer, and presenting both. No I/O."""
