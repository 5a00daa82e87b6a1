"""Ways to get bytes to a worker and back. Back ends know nothing of JAX, and are imported when needed."""
