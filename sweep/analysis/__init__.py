"""Reading a result: selection, reductions and fronts."""
