"""What requests ask of a model, from their lengths."""
