"""Which dispatcher serves an executor."""

import sys
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from safeexec._backends import base
from safeexec._compat import dask, stdlib
from safeexec._driver import fork_guard
from safeexec._driver.direct import DirectDispatcher, plain_backend
from safeexec._driver.dispatcher import Dispatcher
from safeexec._driver.routed import RoutedDispatcher
from safeexec._driver.threads import ThreadDispatcher
from safeexec._errors import InputError, InputTypeError

_WELL_KNOWN = ("concurrent.futures.", "loky.", "distributed.")


def _is_a(executor: object, module: str, name: str) -> bool:
    """`isinstance`, without importing the module."""
    return isinstance(executor, getattr(sys.modules.get(module), name, ()))


def _for_backend(backend: base.Backend) -> Dispatcher:
    return RoutedDispatcher(backend) if base.addresses_workers(backend) else DirectDispatcher(backend)


def dispatcher_for(executor: Any, *, cache: bool) -> Dispatcher:
    if isinstance(executor, base.Backend):
        return _for_backend(executor)
    if not type(executor).__module__.startswith(_WELL_KNOWN) and (found := base.from_entry_points(executor)):
        return _for_backend(found)
    if (of_dask := dask.client_of(executor)) is not None:
        return _for_dask(*of_dask)
    if _is_a(executor, "multiprocessing.pool", "Pool"):
        return _for_multiprocessing(executor, cache)
    if _is_a(executor, "submitit.core.core", "Executor"):
        from safeexec._backends.submitit import SubmititBackend

        return RoutedDispatcher(SubmititBackend(executor))
    if not isinstance(executor, Executor):
        given = f"the class {executor.__name__}" if isinstance(executor, type) else type(executor).__name__
        raise InputTypeError(
            "wrap() accepts a concurrent.futures.Executor (such as a thread, process, loky or MPI pool), a "
            "dask Client, a multiprocessing.Pool, a submitit executor or a safeexec.Backend. It got "
            f"{given}. For workers of safeexec's own, call safeexec.pool()."
        )
    if isinstance(executor, ThreadPoolExecutor):
        if not _is_a(executor, "concurrent.futures.interpreter", "InterpreterPoolExecutor"):
            return ThreadDispatcher(executor)
    elif (context := stdlib.process_context(executor)) and context.get_start_method().startswith("fork"):
        return fork_guard.ForkGuard(executor)
    return DirectDispatcher(plain_backend(executor))


def _for_dask(client: Any, options: dict[str, Any]) -> Dispatcher:
    from safeexec._backends.dask.backend import DaskBackend

    if client.asynchronous:
        raise InputError(
            "wrap() cannot use an asynchronous dask Client: waiting for a result would block the event loop "
            "that delivers it. Wrap Client(address), and await its futures with asyncio.wrap_future()."
        )
    return RoutedDispatcher(DaskBackend(client, options), takes_inputs=True)


def _for_multiprocessing(pool: Any, cache: bool) -> Dispatcher:
    from safeexec._backends.multiprocessing import (
        MultiprocessingBackend,
        ReplacedPoolBackend,
        ThreadPoolAdapter,
    )
    from safeexec._driver.own_pool import PoolDispatcher

    if _is_a(pool, "multiprocessing.pool", "ThreadPool"):
        return ThreadDispatcher(ThreadPoolAdapter(pool))
    context = stdlib.pool_context(pool)
    # By the time that it forks again, a result may have started JAX here.
    will_fork = context.get_start_method() == "fork" and stdlib.pool_renews_workers(pool)
    if will_fork or fork_guard.inherits_jax(context, has_forked=True):
        return PoolDispatcher(ReplacedPoolBackend(pool), *stdlib.initializer(pool), cache)
    return RoutedDispatcher(MultiprocessingBackend(pool))
