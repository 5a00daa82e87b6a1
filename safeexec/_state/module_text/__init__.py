"""The text of the user's modules: `sources` sends it and imports from it, and `source_text` reads it."""
