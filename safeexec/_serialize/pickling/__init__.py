"""Turning an object into a stream and the blobs that travel beside it."""
