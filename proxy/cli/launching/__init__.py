"""The parts of `turnout launch`."""
