"""Models, and the adapters to their services."""
