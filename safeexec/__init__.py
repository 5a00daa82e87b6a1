"""Run JAX code on any executor, correctly and compiled once."""
