"""The subclass of quimb's optimiser."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from quimb.tensor.optimize import JaxHandler, convert_raw_arrays
from quimb.utils import tree_flatten, tree_map

import safeexec
from safeexec._errors import InputError, InputTypeError
from safeexec._system.disk_cache import DiskCache
from safeexec.quimb._compat import OptimizerBase
from safeexec.quimb._optimizer.circuits import CircuitOptimizer
from safeexec.quimb._optimizer.handler import Handler
from safeexec.quimb._optimizer.objective import Objective
from safeexec.quimb._optimizer.parts import Quantity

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


def _types(vectorizer: Any) -> list[Any]:
    return [(info.shape, info.dtype) for info in vectorizer.infos]


def _source(given: Any) -> tuple[Any, dict[str, list[Any]]]:
    """A dictionary that the user passed, and the objects that each entry holds now."""
    given = given if isinstance(given, Mapping) else dict(given or ())
    return given, {name: tree_flatten(value) for name, value in given.items()}


def _take_changes(own: dict[str, Any], given: Any, seen: dict[str, list[Any]]) -> None:
    """Copy to `own` the entries of `given` in which the user has replaced something."""
    for name, leaves in _source(given)[1].items():
        if name not in seen or list(map(id, leaves)) != list(map(id, seen[name])):
            own[name], seen[name] = tree_map(lambda leaf: leaf, given[name]), leaves


class TNOptimizer(CircuitOptimizer, OptimizerBase):
    """`quimb.tensor.TNOptimizer`, starting and stepping much faster with the JAX back end.

    Every argument means what it does in quimb, and other back ends behave just as they do there.

    Args:
        executor: Anything that `safeexec.wrap` accepts. The loss's terms are shared among its workers and
            stay there. It is not shut down. With None, everything runs in this process.
        progbar: Whether to show the progress of tracing and compiling, and of optimising.
        cache: Whether to keep compiled code on disk for later runs, in `$SAFEEXEC_CACHE_DIR` or else
            `~/.cache/safeexec`.
    """

    handler: Any = None
    bounds: Any
    vectorizer: Any
    loss_constants: dict[str, Any]
    _sources: tuple[Any, ...] = ()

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
                DiskCache.from_environment() if cache else None,
                partial(getattr, self, "progbar"),
                jit_fn=options.jit_fn,
                device=options.device,
            )
            self._set_objective(self.loss_constants)
            # quimb keeps converted copies, in which `reset` would not see a change to the user's arrays.
            self._sources = _source(loss_constants), _source(loss_kwargs)
            self.loss_constants = tree_map(lambda leaf: leaf, dict(self._sources[0][0]))

    def reset(
        self,
        tn: Any = None,
        clear_info: bool = True,
        loss_target: float | None = None,
        *,
        constants: bool = True,
    ) -> None:
        """Start again, from `tn` if it is given.

        Args:
            constants: Whether to read every constant afresh: the constant tensors of `tn`, `loss_constants`,
                `loss_kwargs` and whatever the losses capture. That traces the losses again. With False, only
                the parameters are taken from `tn`, which must be shaped as before.
        """
        if not isinstance(self.handler, Handler):
            return super().reset(tn, clear_info=clear_info, loss_target=loss_target)  # type: ignore[no-any-return]
        before = dict(vars(self))
        super().reset(tn, clear_info=clear_info, loss_target=loss_target)
        if constants:
            if self.bounds is not None and len(self.bounds) != self.d:
                self.bounds = self.bounds[0]
            for source, own in zip(self._sources, (self.loss_constants, self.loss_kwargs), strict=False):
                _take_changes(own, *source)
            self._set_objective(tree_map(_as_constant, self.loss_constants))
        elif _types(self.vectorizer) != _types(before["vectorizer"]):
            self.__dict__.update(before)
            raise InputError(
                "reset(tn, constants=False) needs variables of the same shapes and dtypes as before, "
                "in the same order. Leave out constants=False to optimise a different network."
            )

    def _set_objective(self, constants: dict[str, Any]) -> None:
        if not self.d:
            raise InputError("There is nothing to optimise. Check tags, shared_tags and constant_tags.")
        losses = self.loss_fn if isinstance(self.loss_fn, list) else [self.loss_fn]
        layout, options = self.vectorizer.ref_tree, dict(self.loss_kwargs)
        self.handler.set_objective(
            Objective(self._tagged_target, layout, self.norm_fn, losses, constants, options)
        )
        self.handler.shortcut = self._shortcut(self.handler.executor, cache=self.handler.cache is not None)

    # quimb's own versions of these three unpack the vector and pack the result, which can take longer than a
    # step.

    def vectorized_value(self, x: Any) -> Any:
        """The loss at the vector `x`."""
        if not isinstance(self.handler, Handler):
            return super().vectorized_value(x)
        self.vectorizer.vector[:] = x
        loss, _ = self.handler.evaluate(Quantity.LOSS, self.vectorizer.vector)
        self._record(loss)
        return loss

    def vectorized_value_and_grad(self, x: Any) -> Any:
        """The loss and its gradient at the vector `x`."""
        if not isinstance(self.handler, Handler):
            return super().vectorized_value_and_grad(x)
        self.vectorizer.vector[:] = x
        loss, self.vectorizer.grad = self.handler.evaluate(Quantity.GRADIENT, self.vectorizer.vector)
        self._record(loss)
        return loss, self.vectorizer.grad

    def vectorized_hessp(self, x: Any, p: Any) -> Any:
        """The product of the Hessian at the vector `x` with the vector `p`."""
        if not isinstance(self.handler, Handler):
            return super().vectorized_hessp(x, p)
        _, product = self.handler.evaluate(
            Quantity.HESSP, *(np.ascontiguousarray(v, np.float64) for v in (x, p))
        )
        self._record(self.loss, is_new=False)
        return product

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
