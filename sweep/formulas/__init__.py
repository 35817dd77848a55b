"""Pure JAX functions of one point. Nothing here knows names, files or grids."""
