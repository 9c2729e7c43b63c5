"""`pl.train` and `pl.discover`: fitting a model to data in memory, with no study and no workspace."""
