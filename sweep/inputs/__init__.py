"""What the user says: parameters, units, model configs, GPUs and traces. Imports no JAX."""
