"""Finding notes: by their words, their meaning, their neighbours and their time."""
