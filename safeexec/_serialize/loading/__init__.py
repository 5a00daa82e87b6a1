"""Rebuilding objects from streams and blobs."""
