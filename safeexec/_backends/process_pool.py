"""loky and `ProcessPoolExecutor`, where a round trip costs more than a quick task does."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from safeexec._backends.base import Backend
from safeexec._backends.futures import SlimFuture
from safeexec._compat import stdlib

_MODULES = ("concurrent.futures.process", "loky.", "joblib.externals.loky.")


def _run_each(fn: Callable[[bytes], bytes], payloads: dict[int, bytes]) -> dict[int, bytes]:
    return {number: fn(payload) for number, payload in payloads.items()}


class _Pile:
    """Calls that share one task of the pool's. That pickles its arguments only as it starts the task.

    So calls can join and leave until then, and are in the pool's own queue all the while.
    """

    def __init__(self, pool: Any, fn: Callable[[bytes], bytes], kind: object) -> None:
        self.kind = kind
        self.payloads: dict[int, bytes] = {}
        self.members: dict[int, _Member] = {}
        self.inner: Future[dict[int, bytes]] = pool.submit(_run_each, fn, self.payloads)
        self.inner.add_done_callback(self._finished)

    def _finished(self, inner: Future[dict[int, bytes]]) -> None:
        members, self.members, self.payloads = self.members, {}, {}
        for number, member in members.items():
            if inner.cancelled():
                SlimFuture.cancel(member)
            elif error := inner.exception():
                member.fail(error)
            elif number in inner.result():
                member.succeed(inner.result()[number])


class _Member(SlimFuture[bytes]):
    def __init__(self, pile: _Pile, number: int) -> None:
        super().__init__()
        self._pile, self._number = pile, number

    def running(self) -> bool:
        return self._pile.inner.running() and not self.done()

    def cancel(self) -> bool:
        with stdlib.lock_of(self._pile.inner):
            if not stdlib.is_pending(self._pile.inner):
                return self.cancelled()
            self._pile.payloads.pop(self._number, None)
        return super().cancel()


class ProcessPoolBackend(Backend):
    quick_seconds = 0.002

    def __init__(self, executor: Any) -> None:
        super().__init__(executor)
        self._numbers = itertools.count()
        self._pile: _Pile | None = None

    @classmethod
    def accepts(cls, executor: object) -> bool:
        return type(executor).__module__.startswith(_MODULES) and not stdlib.counts_tasks(executor)

    def submit_with_others(
        self, fn: Callable[[bytes], bytes], payload: bytes, kind: object, most: int
    ) -> Future[bytes]:
        """Like `submit`, in a pile of at most `most` calls of one `kind`."""
        member = None if stdlib.is_shut_down(self.executor) else self._join(payload, kind, most)
        if member is None:
            self._pile = _Pile(self.executor, fn, kind)
            member = self._join(payload, kind, most)
        return member or self.submit(fn, payload)

    def _join(self, payload: bytes, kind: object, most: int) -> _Member | None:
        pile = self._pile
        if pile is None or pile.kind != kind or len(pile.members) >= most:
            return None
        with stdlib.lock_of(pile.inner):
            if not stdlib.is_pending(pile.inner):
                return None
            number = next(self._numbers)
            member = pile.members[number] = _Member(pile, number)
            pile.payloads[number] = payload
            return member
