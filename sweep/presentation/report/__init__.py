"""One self-contained HTML page about a saved result."""
