"""Errors and warnings. Each error also subclasses the standard one that callers already catch."""

import errno
import pickle
from concurrent.futures import BrokenExecutor, CancelledError


class SafeExecError(Exception):
    """Base of every error that safeexec raises itself."""


class InputError(SafeExecError, ValueError):
    """An argument has a value that cannot work."""


class InputTypeError(SafeExecError, TypeError):
    """An argument is of the wrong kind."""


class UnsupportedTransformError(SafeExecError, NotImplementedError):
    """A `Program` cannot be transformed in that way."""


class SendError(SafeExecError, pickle.PicklingError):
    """An object cannot be serialised."""


class LoadError(SafeExecError, pickle.UnpicklingError):
    """Serialised data cannot be turned back into objects here."""


class MissingModuleError(LoadError, ModuleNotFoundError):
    """A task, or stored data, needs a module that cannot be imported here."""


class FormatError(LoadError, ValueError):
    """Stored data is truncated, corrupt, or in a format that this release cannot read."""


class VersionError(SafeExecError, RuntimeError):
    """The driver and a worker run versions that cannot work together."""


class WorkerDiedError(SafeExecError, BrokenExecutor):
    """A worker process ended while it held a task."""


class TaskTimeoutError(SafeExecError, TimeoutError):
    """A task ran for longer than its `timeout`, and was ended."""


class TaskInterruptedError(SafeExecError, CancelledError):
    """A running task was ended by `interrupt` or `restart`."""


class UnsupportedError(SafeExecError, NotImplementedError):
    """The executor's back end cannot do what was asked."""


class ResourceError(SafeExecError, OSError):
    """The system has refused something that the task needs, such as a file descriptor."""


class RemoteError(SafeExecError):
    """Stands in for a task's exception that cannot be rebuilt on the driver."""


class RemoteTraceback(Exception):
    """Ends the chain of causes of a task's exception, and prints as the worker's traceback."""


class ShutdownError(SafeExecError, RuntimeError):
    """The executor was shut down before the task could run, or while it ran."""


class SafeExecWarning(UserWarning):
    """A task costs more than it should, or may differ from the same call made locally."""


def explained(error: BaseException) -> BaseException:
    """`error`, or one that says what to do if it means that this process has no file descriptors left."""
    if isinstance(error, SafeExecError) or getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
        return error
    clear = ResourceError(
        errno.EMFILE,
        "Too many open files: this process has run out of file descriptors, and each worker needs two. "
        "Close some files, or raise the limit with `ulimit -n`.",
    )
    clear.__cause__ = error
    return clear
