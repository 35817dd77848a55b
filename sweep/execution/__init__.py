"""From one point to a grid: vmap, blocks, netCDF and Dask."""
