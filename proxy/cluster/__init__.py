"""All that speaks to Valkey, behind the interfaces that a single process also has."""
