"""The folder of a study: paths, atomic writes, claims on tasks, and what the files say about each task."""
