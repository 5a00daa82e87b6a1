"""The driver's log levels on their way to a worker, and a task's records and warnings on their way back."""

import logging
import os
import pickle
import sys
import warnings
from typing import Any

from safeexec._compat import stdlib
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._system.tables import LRU

#: The level of each logger that has one, the argument of `logging.disable`, the loggers that have
#: handlers, and the name of each level.
LogLevels = tuple[dict[str, int], int, list[str], dict[int, str]]

# A cluster's own logs stay with its workers, at their levels.
_OF_THE_ENGINE = ("distributed", "tornado", "bokeh", "submitit")


class _Levels:
    """There are hundreds of loggers, so they are read again only after a change."""

    def __init__(self) -> None:
        self._blob: Blob | None = None
        self._outline: object = None

    def blob(self) -> Blob:
        loggers = logging.root.manager.loggerDict
        names = stdlib.log_level_names()
        outline = len(loggers), bool(logging.root.handlers), names
        if stdlib.log_levels_changed() or self._blob is None or outline != self._outline:
            self._outline = outline
            found = {"": logging.root} | {
                name: logger
                for name, logger in sorted(loggers.copy().items())
                if isinstance(logger, logging.Logger) and name.partition(".")[0] not in _OF_THE_ENGINE
            }
            by_logger = {name: each.level for name, each in found.items() if each.level or not name}
            handled = [name for name, each in found.items() if has_own_handler(each)]
            data = pickle.dumps((by_logger, logging.root.manager.disable, handled, names))
            self._blob = Blob(blobs.digest(data), data)
        return self._blob


levels = _Levels()
_registries: LRU[str, dict[Any, Any]] = LRU(1024)


def has_own_handler(logger: logging.Logger) -> bool:
    return any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers)


def destination(handler: logging.Handler) -> tuple[int, int] | None:
    """The file or terminal that `handler` writes to, the same in every process of a host."""
    try:
        status = os.fstat(handler.stream.fileno())  # type: ignore[attr-defined]
    except (AttributeError, OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def show_record(fields: dict[str, Any], extra: dict[str, Any] | None) -> None:
    """Hand a task's record to the driver's handlers, except those whose file the worker has written it to."""
    shown_in = set(fields.pop("shown_in", ())) - {None}
    record = logging.makeLogRecord(fields | (extra or {}))
    logger: logging.Logger | None = logging.getLogger(record.name)
    assert logger is not None
    if not shown_in:
        logger.handle(record)
    elif not logger.disabled and logger.filter(record):
        while logger is not None:
            for handler in logger.handlers:
                if record.levelno >= handler.level and destination(handler) not in shown_in:
                    handler.handle(record)
            logger = logger.parent if logger.propagate else None


def show_warning(fields: dict[str, Any], warning: object) -> None:
    """Issue a task's warning here, so that a repeat from another worker is held back like any repeat."""
    filename, lineno, module = fields["at"]
    warning = warning if isinstance(warning, Warning) else UserWarning(fields["text"])
    registry = _registries.get(filename) or {}
    _registries.put(filename, registry)
    try:
        warnings.warn_explicit(warning, type(warning), filename, lineno, module or filename, registry)
    except Warning:  # A filter has made it an error since the task was submitted.
        print(warnings.formatwarning(warning, type(warning), filename, lineno), end="", file=sys.stderr)
