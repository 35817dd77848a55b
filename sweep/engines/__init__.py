"""What is known of each serving engine, and its fitted profile. Imports no JAX."""
