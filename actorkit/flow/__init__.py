"""Ways to run work side by side, and to share its results."""
