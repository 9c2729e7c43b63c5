"""A study's results as tables, figures and an HTML page. None of this imports torch.

`reading` loads the stored results, `aggregation` averages them over folds and seeds, and `results` offers both as data
frames. `tables`, `ranking`, `plots` and `paper` interpret them. `collate`, `figures` and `page` write the files.
"""
