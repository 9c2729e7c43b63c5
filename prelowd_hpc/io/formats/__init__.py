"""Opening data files as `xarray.Dataset`s with the names that the files use."""
