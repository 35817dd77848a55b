"""`tune`: what a running server can carry, and which of its flags are worth changing."""
