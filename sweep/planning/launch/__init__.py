"""Scripts that start the deployment that a point describes."""
