"""From datasets to answers."""
