"""Everything that knows JAX. Nothing here knows of executors."""
