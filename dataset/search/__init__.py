"""Search a user's documents: split them into passages, and keep those in SQLite's full-text index."""
