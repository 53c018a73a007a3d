"""What outlasts a request: the counts that requests take and give back, and the state folder."""
