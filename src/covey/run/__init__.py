"""A run: the object that owns its parts, and all that happens between its steps."""
