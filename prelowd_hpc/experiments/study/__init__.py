"""Study files: their schema, their checks, and the tasks that they expand to."""
