"""Hugging Face models as Covey runs them: loaded, probed, and with faster parts swapped in for the length of a pass."""
