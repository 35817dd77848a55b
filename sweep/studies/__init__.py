"""Questions about one deployment or one chip."""
