"""The servers that a point describes, and the files that start them."""
