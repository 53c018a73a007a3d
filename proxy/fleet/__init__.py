"""The live state of backends and the models that they serve."""
