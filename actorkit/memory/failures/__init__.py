"""Why runs fail, and what helps."""
