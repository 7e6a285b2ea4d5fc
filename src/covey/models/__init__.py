"""Hugging Face models as Covey runs them: loaded, packed, and with only their attention swapped."""
