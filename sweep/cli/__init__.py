"""The `sweep` command. Modules import JAX and xarray only inside the commands that need them."""
