"""Crop directories: `records` reads and writes their state, and `directory` modifies them."""
