"""Everything that needs JAX. Nothing here knows of executors."""

# A worker's import hook loads modules of this package as soon as JAX has loaded. Importing JAX here, first,
# keeps that hook from meeting a module that is only half imported.
import jax  # noqa: F401
