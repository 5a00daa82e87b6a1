"""Everything that needs JAX. Nothing here knows of executors."""

# A worker imports modules of this package as soon as JAX has loaded, so none may be halfway in by then.
import jax  # noqa: F401
