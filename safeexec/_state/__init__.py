"""The driver's state that goes with a task, with one module for each kind.

Each has the part that reads it on the driver, and below that the part that puts it in force on a worker.
`capture` calls the first and `in_force` the second. A new setting that can be read and then set needs only a
hook. Any other kind needs a module here, a field of `capture.Header` and a step in `in_force`.

    variables           of scripts and modules; `module_text` has the modules' text
    random_numbers      generators and JAX keys, those that workers make included
    mapped_files        `np.memmap`
    context_variables
    surroundings        the path, the directory and the warning filters; `environment` has its variables
    task_settings       undoes the environment variables and logging settings that a task set
    jax_settings        and `jax_on_threads` for a thread pool
    hooks               `register_state`, on which `libraries` carries the libraries' settings
    registered_reducers those of `register_reducer`, for results
    nnx_updates         a warning about what does not come back
"""

from safeexec._state import libraries as _libraries  # noqa: F401  # It registers their hooks.
from safeexec._state.capture import DriverState, PoolInitializer, current
from safeexec._state.nnx_updates import report as report_lost_updates

__all__ = ["DriverState", "PoolInitializer", "current", "report_lost_updates"]
