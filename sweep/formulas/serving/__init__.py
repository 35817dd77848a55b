"""From the time of a step to what a deployment delivers under load."""
