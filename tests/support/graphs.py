"""Building the engine's graphs from JAX functions."""

import jax

from safeexec.quimb._autodiff.reader import Reader


def read_function(function, *arguments):
    """Trace a JAX function of arrays into the graph of `arguments`. Returns its results, flattened."""
    closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments))
    return Reader(arguments[0].graph).read(closed.jaxpr, closed.consts, arguments)
