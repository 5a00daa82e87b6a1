"""The subclass of quimb's optimiser."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import quimb.tensor as qtn
from quimb.tensor.optimize import JaxHandler, identity_fn
from quimb.utils import tree_flatten, tree_map

import safeexec
from safeexec._errors import InputError, InputTypeError
from safeexec._system.disk_cache import DiskCache
from safeexec.quimb import _migrations
from safeexec.quimb._arrays import are_single
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.from_network import sites_of
from safeexec.quimb._compat import OptimizerBase
from safeexec.quimb._energy.expectation import Expectation, terms_read
from safeexec.quimb._energy.scope import Scope, ScopedLoss, within
from safeexec.quimb._hamiltonian.hermitian import read_hamiltonian
from safeexec.quimb._optimizer import targets
from safeexec.quimb._optimizer.handler import Handler, is_on_cpu
from safeexec.quimb._optimizer.objective import Objective, copied, snapshot
from safeexec.quimb._optimizer.parts import Quantity
from safeexec.quimb._optimizer.shortcut import Shortcut, plan_shortcut
from safeexec.quimb._threads import ulimits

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


def _source(given: Any) -> tuple[Any, dict[str, list[Any]]]:
    """A dictionary that the user passed, and the objects that each entry holds now."""
    given = given if isinstance(given, Mapping) else dict(given or ())
    return given, {name: tree_flatten(value) for name, value in given.items()}


def _take_changes(own: dict[str, Any], given: Any, seen: dict[str, list[Any]]) -> None:
    """Copy to `own` the entries of `given` in which the user has replaced something."""
    for name, leaves in _source(given)[1].items():
        if name not in seen or list(map(id, leaves)) != list(map(id, seen[name])):
            own[name], seen[name] = tree_map(lambda leaf: leaf, given[name]), leaves


def _whole_run(method: Callable[..., Any]) -> Any:
    """Makes runs from several threads take turns, and notes whose turn it is, for `_moved_to`."""

    @functools.wraps(method)
    def run(self: "TNOptimizer", *args: Any, **kwargs: Any) -> Any:
        with self._run_lock:
            with self._step_lock:
                outer, self._running_thread = self._running_thread, threading.get_ident()
            try:
                return method(self, *args, **kwargs)
            finally:
                self._running_thread = outer

    return run


class TNOptimizer(OptimizerBase):
    """`quimb.tensor.TNOptimizer`, starting and stepping much faster with the JAX back end.

    Every argument means what it does in quimb, and other back ends behave just as they do there.

    Args:
        executor: Anything that `safeexec.wrap` accepts. The loss's terms are shared among its workers and
            stay there. It is not shut down. With None, everything runs in this process.
        progbar: Whether to show the progress of tracing and compiling, and of optimising.
        cache: Whether to keep compiled code on disk for later runs, in `$SAFEEXEC_CACHE_DIR` or else
            `~/.cache/safeexec`.
    """

    __module__ = "safeexec.quimb"

    handler: Any = None
    bounds: Any
    vectorizer: Any
    loss_constants: dict[str, Any]
    _sources: tuple[Any, ...] = ()
    #: `loss_constants` as they were when the optimiser was made or reset. Only the JAX back end needs them.
    _constants: dict[str, Any] | None = None
    _variables: Variables | None = None
    _running_thread: int | None = None
    _is_being_loaded = False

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
        earlier, loss_fn = set(vars(self)), _checked(loss_fn)
        only = loss_fn[0] if isinstance(loss_fn, list) and len(loss_fn) == 1 else loss_fn
        self._expectation = only if isinstance(only, Expectation) else None
        self._arguments = {"loss_fn": loss_fn, "executor": executor, "cache": cache, **backend_opts}
        self._run_lock, self._step_lock = threading.RLock(), threading.RLock()
        self._terms: dict[Expectation, Any] = {}
        if autodiff_backend.lower() not in ("auto", "jax"):  # quimb then calls the losses at every step.
            self._terms = terms_read(loss_fn, norm_fn, loss_constants, loss_kwargs)
            loss_fn = (
                tree_map(lambda loss: ScopedLoss(loss, Scope(self._terms)), loss_fn)
                if self._terms
                else loss_fn
            )
        super().__init__(
            tn,
            loss_fn,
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
                functools.partial(getattr, self, "progbar"),
                jit_fn=options.jit_fn,
                device=options.device,
            )
            # quimb keeps converted copies, in which `reset` would not see a change to the user's arrays.
            self._sources = _source(loss_constants), _source(loss_kwargs)
            self.loss_constants = tree_map(lambda leaf: leaf, dict(self._sources[0][0]))
            self._set_objective()
        self._own_attributes: set[str] = {"_own_attributes", "_running_thread", "res", *vars(self)} - earlier

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, and how far the run has come. A copy plans at its first step."""
        names = (
            "loss_constants loss_kwargs tags shared_tags constant_tags loss_target optimizer progbar callback"
        )
        arguments = self._arguments | {name: getattr(self, name) for name in names.split()}
        return {
            "arguments": arguments | {"norm_fn": self._norm_fn, "autodiff_backend": self._backend_name},
            "vector": self.vectorizer.vector,
            "progress": self._progress(),
            "sources": self._sources,
            "constants": self._constants,
            "terms": self._terms,
            "attributes": {name: one for name, one in vars(self).items() if name not in self._own_attributes},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrations.optimizer(state)
        self.__dict__.update(state["attributes"], _is_being_loaded=True)
        arguments, constants = state["arguments"], state.get("constants")
        in_use = {} if constants is None else {"loss_constants": constants}
        with within(Scope(state["terms"])):
            TNOptimizer.__init__(self, **arguments | in_use | {"progbar": False})
        del self._is_being_loaded
        self.progbar, self._sources = arguments["progbar"], state["sources"]
        if constants is not None:  # The next `reset` reads the user's own again.
            self.loss_constants = tree_map(lambda leaf: leaf, arguments["loss_constants"])
        self._restore_progress(state["progress"])
        if state["vector"] is not None:
            self.vectorizer.vector[:] = state["vector"]

    @property
    def norm_fn(self) -> Callable[[Any], Any]:
        return (
            self._norm_fn
            if self._variables is None
            else targets.CircuitVector(self._variables, self._norm_fn)
        )

    @norm_fn.setter
    def norm_fn(self, function: Callable[[Any], Any]) -> None:
        self._norm_fn = function

    def _substitute(self, tn: Any) -> tuple[Any, bool]:
        tags = self.tags, self.shared_tags, self.constant_tags
        # After a `reset`, a circuit that was given to quimb as a vector of angles stays one.
        is_vector = self._expectation or any(tags) or self._variables
        if isinstance(tn, qtn.Circuit) and (is_vector or targets.is_beyond_quimb(tn)):
            self._variables = targets.circuit_variables(tn, *tags)
            self._arguments = self._arguments | {"tn": self._variables.ansatz.circuit}
            return targets.CircuitVector(self._variables).start(), False
        self._variables, target = None, targets.with_float_angles(tn)
        self._arguments = self._arguments | {"tn": target}
        # quimb copies a network, but converts the parts of any other target in place.
        return target if isinstance(target, qtn.TensorNetwork) else copied(target), True

    def get_tn_opt(self) -> Any:
        """The target with the optimised parameters."""
        precision = (
            self.handler.precision() if isinstance(self.handler, Handler) else contextlib.nullcontext()
        )
        with self._step_lock, precision:
            if self._variables is not None:
                return self.norm_fn(self.vectorizer.vector.astype(self._variables.dtype))
            return copied(super().get_tn_opt())  # quimb's may share its parts with later results.

    @_whole_run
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
                the parameters are taken from `tn`, which must otherwise be as before.
        """
        with self._step_lock:
            before = dict(vars(self))
            try:
                super().reset(tn, clear_info=clear_info, loss_target=loss_target)
                if isinstance(self.handler, Handler) and constants:
                    self._read_constants()
                elif isinstance(self.handler, Handler) and tn is not None:
                    self._take_parameters_only(before)
                elif constants:
                    self._terms.update(terms_read(list(self._terms)))
            except BaseException:
                self.__dict__ = before  # A failure must not leave the new target with the old loss.
                raise

    def _read_constants(self) -> None:
        if self.bounds is not None and len(self.bounds) != self.d:
            self.bounds = self.bounds[0]
        for source, own in zip(self._sources, (self.loss_constants, self.loss_kwargs), strict=False):
            _take_changes(own, *source)
        self._set_objective()

    def _take_parameters_only(self, before: dict[str, Any]) -> None:
        """Put back the earlier target, for which the losses were traced, with the values of the new one."""
        new, new_order = targets.signature(self._tagged_target, self.vectorizer, self._variables)
        values = self.vectorizer.vector[new_order]
        self.__dict__.update({name: before[name] for name in (*self._TARGET, "_variables", "_arguments")})
        old, order = targets.signature(self._tagged_target, self.vectorizer, self._variables)
        if new != old:
            raise InputError(
                "reset(tn, constants=False) needs the same network as before: variables of the same shapes, "
                "dtypes and names, and the same constant tensors, exponent, fixed angles, expressions and "
                "tags. Leave out constants=False to optimise a different one."
            )
        self.vectorizer.vector[order] = values

    def _set_objective(self) -> None:
        if not self.d:
            raise InputError("There is nothing to optimise. Check tags, shared_tags and constant_tags.")
        losses = self.loss_fn if isinstance(self.loss_fn, list) else [self.loss_fn]
        constants, options = tree_map(snapshot, self.loss_constants), dict(self.loss_kwargs)
        self._constants, self._terms = constants, terms_read(losses, constants, options, self._norm_fn)
        scope = Scope(self._terms, self.handler.cache is not None, self.progbar)
        scoped = [ScopedLoss(loss, scope) for loss in losses]
        shortcut, layout = functools.cache(self._shortcut), self.vectorizer.ref_tree
        if not self._is_being_loaded:  # A stored result must open also where its next step would not fit.
            shortcut()
        objective = Objective(self._tagged_target, layout, self.norm_fn, scoped, constants, options)
        self.handler.set_objective(
            objective, shortcut, [self._arguments["tn"], losses, options, self._norm_fn]
        )

    def _shortcut(self) -> Shortcut | None:
        """None unless the loss is just an energy, and every free gate can be differentiated."""
        loss, network = self._expectation, self._tagged_target
        if loss is None or self._norm_fn is not identity_fn or self._constants or self.loss_kwargs:
            return None
        if loss.is_projector:
            return None
        angles: targets.CircuitVector | targets.NetworkVector
        if self._variables is not None:
            (network, movable), angles = self._variables.tensors(), targets.CircuitVector(self._variables)
        elif isinstance(network, qtn.TensorNetwork):
            if "GATE_0" in network.tag_map and not any(isinstance(one, qtn.PTensor) for one in network):
                raise InputError(
                    "This network has no free parameter, and its gates would move as plain tensors. "
                    "Pass the circuit itself, whose angles are then freed, in the place of circuit.psi."
                )
            angles = targets.NetworkVector(network, self.vectorizer.infos)
            movable = angles.movable
        else:
            return None
        hamiltonian = read_hamiltonian(self._terms.get(loss, loss.terms), sites_of(network))
        lacks_slopes = self._variables is not None and self._variables.without_slopes().any()
        if lacks_slopes or not all(isinstance(tensor, qtn.PTensor) for tensor in movable):
            return None
        if ulimits():
            is_on_cpu()  # If this starts JAX's back end, the route must fit in what that leaves.
        return plan_shortcut(
            network,
            movable,
            angles,
            hamiltonian,
            dtype=np.complex64 if are_single(self.vectorizer.infos) else np.complex128,
            optimize=loss.optimize,
            executor=self.handler.executor,
            cache=self.handler.cache is not None,
            progress=self.progbar,
        )

    # quimb's own versions of these three unpack the vector and pack the result, which can take longer than a
    # step.

    def vectorized_value(self, x: Any) -> Any:
        """The loss at the vector `x`."""
        with self._step_lock:
            if not isinstance(self.handler, Handler):
                return super().vectorized_value(x)
            loss, _ = self.handler.evaluate(Quantity.LOSS, self._moved_to(x))
            self._record(loss)
            return loss

    def vectorized_value_and_grad(self, x: Any) -> Any:
        """The loss and its gradient at the vector `x`."""
        with self._step_lock:
            if not isinstance(self.handler, Handler):
                loss, gradient = super().vectorized_value_and_grad(x)
                return loss, gradient.copy()  # quimb writes the next one into the same array.
            loss, gradient = self.handler.evaluate(Quantity.GRADIENT, self._moved_to(x))
            self.vectorizer.grad = gradient.copy()
            self._record(loss)
            return loss, gradient

    def vectorized_hessp(self, x: Any, p: Any) -> Any:
        """The product of the Hessian at the vector `x` with the vector `p`."""
        with self._step_lock:
            if not isinstance(self.handler, Handler):
                return super().vectorized_hessp(x, p).copy()
            vectors = (np.ascontiguousarray(one, np.float64) for one in (x, p))
            _, product = self.handler.evaluate(Quantity.HESSP, *vectors)
            self._record(self.loss, is_new=False)
            return product

    def _moved_to(self, x: Any) -> Any:
        """Copy `x` into the optimiser's vector, or into a new one while another thread is in a run."""
        is_free = self._running_thread in (None, threading.get_ident())
        point = self.vectorizer.vector if is_free else np.empty(self.d)
        point[:] = x
        return point

    optimize_scipy = _whole_run(OptimizerBase.optimize_scipy)
    optimize_basinhopping = _whole_run(OptimizerBase.optimize_basinhopping)
    optimize_ipopt = _whole_run(OptimizerBase.optimize_ipopt)
    optimize_nevergrad = _whole_run(OptimizerBase.optimize_nevergrad)

    @_whole_run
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
