"""Values as JSON, by their declared types."""
