"""The search for the best deployment."""
