"""The subclass of quimb's optimiser."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
from quimb.tensor.optimize import JaxHandler, convert_raw_arrays
from quimb.utils import tree_map

import safeexec
from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._compat import OptimizerBase
from safeexec.quimb._engine.store import Store
from safeexec.quimb._optimizer.handler import Handler
from safeexec.quimb._optimizer.problem import Problem
from safeexec.quimb._optimizer.vectorizer import Vectorizer

Loss = Callable[..., Any]


def _checked(loss_fn: Loss | Iterable[Loss]) -> Loss | list[Loss]:
    losses = list(loss_fn) if isinstance(loss_fn, Iterable) else [loss_fn]
    if not losses:
        raise InputError("loss_fn is empty. Pass a function, or a list of functions to be summed.")
    for loss in losses:
        if not callable(loss):
            raise InputTypeError(
                f"loss_fn must be a function or a list of functions, but it holds a {type(loss).__name__}. "
                "Pass arrays through loss_constants and other values through loss_kwargs."
            )
    return losses if isinstance(loss_fn, Iterable) else loss_fn


def _as_constant(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else convert_raw_arrays(value, Handler.to_constant)


class TNOptimizer(OptimizerBase):
    """`quimb.tensor.TNOptimizer`, compiling and stepping much faster with the JAX back end.

    Every argument means what it does in quimb, and other back ends behave just as they do there.

    Args:
        executor: Anything that `safeexec.wrap` accepts. The loss's terms are shared among its workers and
            stay compiled there. It is not shut down. With None, everything runs in this process.
        progbar: Whether to show the progress of compiling, and of optimising.
        cache: Whether to keep compiled programs on disk for later runs, in `$SAFEEXEC_CACHE_DIR` or else
            `~/.cache/safeexec`.
    """

    handler: Any = None
    bounds: Any
    vectorizer: Any

    def __init__(
        self,
        tn: Any,
        loss_fn: Loss | Iterable[Loss],
        norm_fn: Callable[[Any], Any] | None = None,
        loss_constants: dict[str, Any] | None = None,
        loss_kwargs: dict[str, Any] | None = None,
        tags: Any = None,
        shared_tags: Any = None,
        constant_tags: Any = None,
        loss_target: float | None = None,
        optimizer: Any = "L-BFGS-B",
        progbar: bool = True,
        bounds: tuple[float, float] | None = None,
        autodiff_backend: str = "AUTO",
        executor: Any = None,
        callback: Callable[[Any], object] | None = None,
        *,
        cache: bool = True,
        **backend_opts: Any,
    ) -> None:
        if not isinstance(cache, bool):
            raise InputTypeError(
                f"cache must be True or False, not {cache!r}. Set SAFEEXEC_CACHE_DIR to choose the directory."
            )
        super().__init__(
            tn,
            _checked(loss_fn),
            norm_fn=norm_fn,
            loss_constants=loss_constants,
            loss_kwargs=loss_kwargs,
            tags=tags,
            shared_tags=shared_tags,
            constant_tags=constant_tags,
            loss_target=loss_target,
            optimizer=optimizer,
            progbar=progbar,
            bounds=bounds,
            autodiff_backend=autodiff_backend,
            executor=executor,
            callback=callback,
            **backend_opts,
        )
        if self._uses_jax:
            options = JaxHandler(**backend_opts)
            self.handler = Handler(
                None if executor is None else safeexec.wrap(executor, owns=False),
                Store.from_environment() if cache else None,
                partial(getattr, self, "progbar"),
                jit_fn=options.jit_fn,
                device=options.device,
            )
            self._pose()

    def reset(self, tn: Any = None, clear_info: bool = True, loss_target: float | None = None) -> None:
        """Start again, from `tn` if it is given, and read every constant afresh.

        That covers the constant tensors of `tn`, `loss_constants`, `loss_kwargs` and whatever the losses
        capture. Nothing is compiled again unless the structure of the loss has changed.
        """
        super().reset(tn, clear_info=clear_info, loss_target=loss_target)
        if isinstance(self.handler, Handler):
            if self.bounds is not None and len(self.bounds) != self.d:
                self.bounds = self.bounds[0]
            self._pose()

    def _pose(self) -> None:
        if not self.d:
            raise InputError("There is nothing to optimise. Check tags, shared_tags and constant_tags.")
        constants = tree_map(_as_constant, self.loss_constants)
        losses = self.loss_fn if isinstance(self.loss_fn, list) else [self.loss_fn]
        if not isinstance(self.vectorizer, Vectorizer):
            self.vectorizer = Vectorizer(self.vectorizer.unpack())
        layout = self.vectorizer.ref_tree
        problem = Problem(
            self._tagged_target, layout, self.norm_fn, losses, constants, dict(self.loss_kwargs)
        )
        self.handler.pose(problem, self.vectorizer)

    def optimize_nlopt(self, *args: Any, **kwargs: Any) -> Any:
        """As in quimb, except that a `RuntimeError` from the loss or the executor is raised, not hidden."""
        if not isinstance(self.handler, Handler):
            return super().optimize_nlopt(*args, **kwargs)
        self.handler.failure = None
        try:
            result = super().optimize_nlopt(*args, **kwargs)
        except getattr(importlib.import_module("nlopt"), "runtime_error", ()):
            # How nlopt reports a line search that stalls at rounding level. quimb means to stop quietly
            # there, but expects the RuntimeError of older releases.
            result = self.get_tn_opt()
        if self.handler.failure is not None:
            raise self.handler.failure
        return result
