"""Ways to find, verify, grade and evaluate the answers of agents."""
