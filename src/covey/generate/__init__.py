"""From a context to the next segment. Nothing here knows of tools, environments or rewards."""
