"""Getting each task to a worker, and its reply to its future."""
