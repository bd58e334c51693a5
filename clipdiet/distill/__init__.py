"""The teacher and its cache, the student, and its training."""
