"""Collecting a task's log records and warnings, for the driver to show."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from safeexec._protocol.logs import LogLevels, destination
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


def _handlers_of(name: str) -> Iterator[logging.Handler]:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger is not None:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._forward(record)
        except Exception:
            self.handleError(record)

    def _forward(self, record: logging.LogRecord) -> None:
        handlers = list(_handlers_of(record.name))
        if vars(record).setdefault("_forwarder", self) is not self:
            return
        fields = {name: value for name, value in vars(record).items() if name in _STANDARD_FIELDS}
        extra = {name: value for name, value in vars(record).items() if name not in fields and name[0] != "_"}
        fields |= {"msg": record.getMessage(), "args": None, "exc_info": None}
        if record.exc_info and not record.exc_text:
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
        # A worker that was forked, or imported the script, has the driver's handlers too.
        fields["shown_in"] = [destination(each) for each in handlers if record.levelno >= each.level]
        if not _note(False, fields, extra or None) and logging.lastResort:
            is_unhandled = all(isinstance(each, _Forwarder) for each in handlers)
            if is_unhandled and record.levelno >= logging.lastResort.level:
                logging.lastResort.handle(record)


def _module_at(filename: str) -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame else None


class _Collector(PerProcess):
    """Hooks into `logging` and `warnings` on a worker. What no task caused is shown there as before."""

    def __init__(self) -> None:
        self._levels: LogLevels | None = None
        self._own_levels: dict[str, int] = {}
        self._show_here = warnings.showwarning
        self._show: Any = self._show_warning
        super().__init__()

    def renew(self) -> None:
        self._lock = threading.Lock()

    def install(self, levels: LogLevels) -> None:
        if warnings.showwarning is not self._show:
            self._show_here, warnings.showwarning = warnings.showwarning, self._show
        if levels is not self._levels or not logging.root.handlers:
            with self._lock:
                self._adopt(levels)

    def _adopt(self, levels: LogLevels) -> None:
        by_logger, disabled, not_propagating = self._levels = levels
        for name, level in self._own_levels.items():
            logging.getLogger(name).setLevel(level)
        self._own_levels = {name: logging.getLogger(name).level for name in by_logger}
        for name, level in by_logger.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(disabled)
        for logger in map(logging.getLogger, ("", *not_propagating)):
            if not any(isinstance(handler, _Forwarder) for handler in logger.handlers):
                logger.addHandler(_Forwarder())

    def _show_warning(self, message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        with contextlib.suppress(Exception):
            fields = {"text": str(message), "at": (filename, lineno, _module_at(filename))}
            if _note(True, fields, message):
                return
        self._show_here(message, category, filename, lineno, *rest)


collector = _Collector()
