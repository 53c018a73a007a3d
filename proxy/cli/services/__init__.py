"""The service managers behind `turnout service`."""
