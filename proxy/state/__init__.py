"""The state folder, and what Turnout keeps there of what it has learned."""
