"""From one point to many: blocks, the interpreter, the compiler and Dask."""
