"""What the user says: parameters, units, grids, model configs and the catalogs. Imports no JAX."""
