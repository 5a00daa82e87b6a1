"""Every private name of JAX that safeexec relies on, grouped into capabilities.

A capability is checked by its behaviour when it is first used. Each function here says what it does when its
capability is lost, so that a change inside JAX costs one feature.
"""

from safeexec._jax.compat import cache_clears, lookups
from safeexec._jax.compat.array_classes import ARRAY_TYPE, TRACEBACK_TYPE, TYPED_ARRAY_TYPE, typed_array
from safeexec._jax.compat.capability import CAPABILITIES
from safeexec._jax.compat.compiling import (
    JitCall,
    cache_key_in_progress,
    compiling_ahead_of_time,
    initialise_lapack,
    jit_call_in_progress,
)
from safeexec._jax.compat.export import Primitive, flat_exported, shape_constraints
from safeexec._jax.compat.jit_options import (
    JIT_ATTRIBUTES,
    JIT_TYPE,
    is_pmap,
    jit_parts,
    pmap_options,
    settle_shard_map_cells,
)
from safeexec._jax.compat.pytrees import pytree_registration, registered_pytree_classes
from safeexec._jax.compat.settings import OPTION_TYPE, entered_mesh, option_count, option_named, options, pin

__all__ = [
    "ARRAY_TYPE",
    "CAPABILITIES",
    "JIT_ATTRIBUTES",
    "JIT_TYPE",
    "OPTION_TYPE",
    "TRACEBACK_TYPE",
    "TYPED_ARRAY_TYPE",
    "JitCall",
    "Primitive",
    "cache_clears",
    "cache_key_in_progress",
    "compiling_ahead_of_time",
    "entered_mesh",
    "flat_exported",
    "initialise_lapack",
    "is_pmap",
    "jit_call_in_progress",
    "jit_parts",
    "lookups",
    "option_count",
    "option_named",
    "options",
    "pin",
    "pmap_options",
    "pytree_registration",
    "registered_pytree_classes",
    "settle_shard_map_cells",
    "shape_constraints",
    "typed_array",
]
