"""What driver and worker must agree on: their messages, plain data, and log records."""
