"""The driver's side: the executor, its futures, and getting each task to a worker and its reply back."""
