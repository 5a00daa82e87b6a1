"""Ways to get bytes to a worker and back, one module for each engine. Each is imported when needed."""
