"""Shell scripts and commands that users bring. They are read, and never run."""
