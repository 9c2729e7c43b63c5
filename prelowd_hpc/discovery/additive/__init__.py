"""A right-hand side that is learned on 1D data and summed over the axes."""
