"""Each algorithm is a short list of choices over the one loop."""
