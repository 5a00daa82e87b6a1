"""The driver's state that goes with a task, with one module for each kind.

Each has the part that reads it on the driver, and below that the part that puts it in force on a worker.
`capture` calls the first and `in_force` the second.

    variables           of scripts and modules; `sources` has the modules' text
    random_numbers      generators and JAX keys; `worker_generators` has those that workers make
    mapped_files        `np.memmap`
    context_variables
    surroundings        the path, the directory and the warning filters; `environment` has its variables
    task_settings       undoes the environment variables and logging settings that a task set
    jax_settings        and `jax_on_threads` for a thread pool
    hooks               `register_state`, which `libraries` uses, and which is the way to add a kind
    registered_reducers those of `register_reducer`, for results
    nnx_updates         a warning about what does not come back
"""

from safeexec._state import libraries as _libraries  # noqa: F401  # It registers their hooks.
from safeexec._state.capture import DriverState, PoolInitializer, current
from safeexec._state.nnx_updates import report as report_lost_updates

__all__ = ["DriverState", "PoolInitializer", "current", "report_lost_updates"]
