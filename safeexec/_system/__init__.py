"""Processes, scratch folders, atomic files, framed buffers and bounded tables. Knows nothing of JAX."""
