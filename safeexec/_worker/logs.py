"""Catching a task's log records and warnings, and sending them to the driver as they happen."""

import collections
import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from safeexec._protocol import messages
from safeexec._protocol.logs import LogLevels, destination, has_own_handler
from safeexec._state import task_settings
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.named_pipe import PipeWriter
from safeexec._telemetry.recording import active, activities
from safeexec._worker.replies import Outcomes

# Of notices that must wait for the reply, this much is kept from the start, from the end, and of the errors.
_KEPT_BYTES = 4 << 20
_STANDARD_NAMES = dict(
    zip(range(0, 60, 10), ("NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"), strict=True)
)
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


class _Latest:
    """The last `_KEPT_BYTES` of numbered notices."""

    def __init__(self) -> None:
        self.notices: collections.deque[tuple[int, bytes]] = collections.deque()
        self._bytes = 0

    def add(self, number: int, notice: bytes) -> None:
        self.notices.append((number, notice))
        self._bytes += len(notice)
        while self._bytes > _KEPT_BYTES and len(self.notices) > 1:
            self._bytes -= len(self.notices.popleft()[1])


class _Backlog:
    """Notices that wait for the reply, in bounded memory. The middle of a flood goes, but for its errors."""

    def __init__(self) -> None:
        self._first: list[bytes] = []
        self._last, self._errors = _Latest(), _Latest()
        self._count = self._bytes = 0

    def add(self, notice: bytes, level: int) -> None:
        if self._bytes < _KEPT_BYTES:
            self._first.append(notice)
            self._bytes += len(notice)
            return
        self._count += 1
        self._last.add(self._count, notice)
        if level >= logging.ERROR:
            self._errors.add(self._count, notice)

    def kept(self) -> list[bytes]:
        later = dict(sorted([*self._errors.notices, *self._last.notices]))
        if len(later) == self._count:
            return [*self._first, *later.values()]
        text = f"{self._count - len(later):,} of this task's log records and warnings are left out here."
        fields = {"name": "safeexec", "msg": text, "levelno": logging.WARNING, "levelname": "WARNING"}
        return [*self._first, b"".join(messages.pack((False, fields, None), [])), *later.values()]


class Outbox:
    """Sends one request's notices: by the driver's pipe, or else by `send`, or else with the reply."""

    _pipe: PipeWriter | None = None
    _backlog: _Backlog | None = None
    _has_tried_pipe = _has_used_pipe = _is_closed = False

    def __init__(self, scratch: str | None, send: Callable[[bytes, int], bool], outcomes: Outcomes) -> None:
        self._scratch, self._send, self._outcomes = scratch, send, outcomes
        self._lock = Lock()

    def add(self, is_warning: bool, fields: dict[str, Any], detail: object) -> bool:
        """False if the request has been answered."""
        notice, level = (
            self._outcomes.notice(is_warning, fields, detail),
            fields.get("levelno", logging.WARNING),
        )
        with self._lock:
            if self._is_closed:
                return False
            if not (self._write(notice) or self._send(notice, level)):
                self._backlog = self._backlog or _Backlog()
                self._backlog.add(notice, level)
        return True

    def _write(self, notice: bytes) -> bool:
        with contextlib.suppress(OSError):
            if not self._has_tried_pipe and self._scratch:
                self._has_tried_pipe = True
                self._pipe = PipeWriter(messages.notice_pipe(self._scratch))
            if self._pipe is not None:
                self._pipe.write(notice)
                self._has_used_pipe = True
                return True
        return False

    def close(self) -> tuple[bool, list[bytes]]:
        """Whether any notices went by the pipe, and those that are left for the reply."""
        with self._lock:
            self._is_closed = True
            if self._pipe is not None:
                self._pipe.close()
        return self._has_used_pipe, self._backlog.kept() if self._backlog else []


def _note(is_warning: bool, fields: dict[str, Any], detail: object) -> bool:
    """False if no task is running here. A main thread that has none is the engine's own."""
    is_main = threading.current_thread() is threading.main_thread()
    activity = activities.thread.activity if is_main else active()
    return bool(activity and activity.notify and activity.notify(is_warning, fields, detail))


def _chain(name: str) -> Iterator[logging.Logger]:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


class _Forwarder(logging.NullHandler):
    """Sends records to the driver. It is on each logger that has a handler there, and is the last resort."""

    def __init__(self) -> None:
        super().__init__()
        #: The driver's level for each logger that stays at a lower one here, for the worker's own handlers.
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
        if task_settings.changed:
            task_settings.undo()
        if warnings.showwarning is not self._show:
            self._show_here, warnings.showwarning = warnings.showwarning, self._show
        if levels is not self._levels:
            with self._lock:
                self._adopt(levels)

    def _adopt(self, levels: LogLevels) -> None:
        task_settings.install()
        by_logger, disabled, handled, names = levels
        _, was_disabled, was_handled, old_names = self._levels or ({}, logging.NOTSET, [], _STANDARD_NAMES)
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
        for level, name in names.items() - old_names.items():
            logging.addLevelName(level, name)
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
