"""The figures behind `sweep.plot`."""
