"""A run's settings: the schema, the built-in recipes, loading and migrations."""
