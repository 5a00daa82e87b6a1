"""Errors and warnings. Each error also subclasses the standard one that callers already catch."""

import pickle
from concurrent.futures import BrokenExecutor


class SafeExecError(Exception):
    """Base of every error that safeexec raises itself."""


class InputError(SafeExecError, ValueError):
    """An argument has a value that cannot work."""


class InputTypeError(SafeExecError, TypeError):
    """An argument is of the wrong kind."""


class UnsupportedTransformError(SafeExecError, NotImplementedError):
    """A frozen program cannot be transformed in that way."""


class SendError(SafeExecError, pickle.PicklingError):
    """An object cannot be serialised."""


class LoadError(SafeExecError, pickle.UnpicklingError):
    """Serialised data cannot be turned back into objects here."""


class MissingModuleError(LoadError, ModuleNotFoundError):
    """A task needs a module that its worker cannot import."""


class FormatError(LoadError, ValueError):
    """Stored data is truncated, corrupt, or in a format that this release cannot read."""


class VersionError(SafeExecError, RuntimeError):
    """The driver and a worker run versions that cannot work together."""


class WorkerDiedError(SafeExecError, BrokenExecutor):
    """A worker process ended while it held a task."""


class RemoteError(SafeExecError):
    """Stands in for a task's exception that cannot be rebuilt on the driver."""


class RemoteTraceback(Exception):
    """Ends the chain of causes of a task's exception, and prints as the worker's traceback."""


class ShutdownError(SafeExecError, RuntimeError):
    """The executor was shut down before the task could run, or while it ran."""


class SafeExecWarning(UserWarning):
    """The answer is right, but it costs more than it should."""
