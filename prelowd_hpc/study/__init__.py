"""What to compute and where: study files, site profiles, and the tasks that a study expands to."""
