"""One module for each kind of server: facts and dialect, no decisions."""
