"""Collecting a task's log records and warnings, for the driver to show."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from safeexec._protocol.logs import LogLevels, destination, has_own_handler
from safeexec._system.forks import PerProcess
from safeexec._telemetry.recording import active, activities

_MAX_NOTICES = 10_000
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def _note(is_warning: bool, fields: dict[str, Any], detail: object) -> bool:
    """False if no task is running here. A main thread that has none is the engine's own."""
    is_main = threading.current_thread() is threading.main_thread()
    activity = activities.thread.activity if is_main else active()
    if activity is None:
        return False
    if len(activity.notices) < _MAX_NOTICES:
        activity.notices.append((is_warning, fields, detail))
    elif len(activity.notices) == _MAX_NOTICES:
        message = f"A task logged more than {_MAX_NOTICES:,} records and warnings. The rest are left out."
        fields = {"name": "safeexec", "msg": message, "levelno": logging.WARNING, "levelname": "WARNING"}
        activity.notices.append((False, fields, None))
    return True


def _chain(name: str) -> Iterator[logging.Logger]:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


class _Forwarder(logging.NullHandler):
    """Stands wherever the driver has a handler, and is the last resort for records that meet none."""

    def __init__(self) -> None:
        super().__init__()
        #: The driver's levels for the loggers that are kept lower for the sake of the worker's own handlers.
        self.floors: dict[logging.Logger, int] = {}
        self._last_resort = logging.lastResort

    def handle(self, record: logging.LogRecord) -> bool:
        if "_is_forwarded" not in vars(record):
            vars(record)["_is_forwarded"] = True
            try:
                self._forward(record)
            except Exception:
                self.handleError(record)
        return True

    def _forward(self, record: logging.LogRecord) -> None:
        loggers = list(_chain(record.name))
        if record.levelno < next((self.floors.get(each, 0) for each in loggers if each.level), 0):
            return
        fields = {name: value for name, value in vars(record).items() if name in _STANDARD_FIELDS}
        extra = {name: value for name, value in vars(record).items() if name not in fields and name[0] != "_"}
        fields |= {"msg": record.getMessage(), "args": None, "exc_info": None}
        if record.exc_info and not record.exc_text:
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
        # A worker that was forked, or imported the script, has the driver's handlers too.
        handlers = [each for logger in loggers for each in logger.handlers if each is not self]
        fields["shown_in"] = [destination(each) for each in handlers if record.levelno >= each.level]
        is_lost = not _note(False, fields, extra or None) and not handlers
        if is_lost and self._last_resort and record.levelno >= self._last_resort.level:
            self._last_resort.handle(record)


def _module_at(filename: str) -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame else None


class _Collector(PerProcess):
    """Hooks into `logging` and `warnings` on a worker. What no task caused is shown there as before."""

    def __init__(self) -> None:
        self._levels: LogLevels | None = None
        self._replaced: dict[logging.Logger, tuple[int, int]] = {}  # the worker's own level, and the driver's
        self._forwarder = _Forwarder()
        self._show_here = warnings.showwarning
        self._show: Any = self._show_warning
        super().__init__()

    def renew(self) -> None:
        self._lock = threading.Lock()

    def install(self, levels: LogLevels) -> None:
        if warnings.showwarning is not self._show:
            self._show_here, warnings.showwarning = warnings.showwarning, self._show
        if levels is not self._levels:
            with self._lock:
                self._adopt(levels)

    def _adopt(self, levels: LogLevels) -> None:
        by_logger, disabled, handled = levels
        _, was_disabled, was_handled = self._levels or ({}, logging.NOTSET, [])
        self._levels, forwarder = levels, self._forwarder
        for logger, (own, given) in self._replaced.items():
            if logger.level == given:
                logger.setLevel(own)
        self._replaced, forwarder.floors = {}, {}
        for name, level in by_logger.items():
            logger = logging.getLogger(name)
            if 0 < logger.level < level and any(map(has_own_handler, _chain(name))):
                forwarder.floors[logger] = level
            else:
                self._replaced[logger] = logger.level, level
                logger.setLevel(level)
        if disabled != was_disabled:
            logging.disable(disabled)
        # Not on the root unless the driver has one there, or a task's `basicConfig` would do nothing.
        for name in set(was_handled) - set(handled):
            logging.getLogger(name).removeHandler(forwarder)
        for name in handled:
            logging.getLogger(name).addHandler(forwarder)
        logging.lastResort = forwarder

    def _show_warning(self, message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        with contextlib.suppress(Exception):
            fields = {"text": str(message), "at": (filename, lineno, _module_at(filename))}
            if _note(True, fields, message):
                return
        self._show_here(message, category, filename, lineno, *rest)


collector = _Collector()
