"""Setups: code that runs once on each worker and may make or seed a generator, such as `if RNG is None:`.

This is what the driver, in `numbering`, tells a worker, in `worker_generators`, about them.
"""

import collections
import functools
import gc
import types
from collections.abc import Collection, Set
from typing import Any, NamedTuple

from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling.contents import RANDOM
from safeexec._serialize.reducers import objects
from safeexec._state.variables import places
from safeexec._state.variables.own import Slot, inner_slots
from safeexec._state.variables.plans import Plan

_MAKERS = frozenset(
    {"default_rng", "RandomState", "Random", "Generator", "Rngs", "LatinHypercube", "Sobol", "random_state"}
)
_MAKER_ATTRIBUTES: dict[type, str] = {
    objects.MEMOISED_TYPE: "__wrapped__",
    collections.defaultdict: "default_factory",
    functools.cached_property: "func",
}

#: The name of each JAX key that a task replaces, after the method that does so to its `self`, or after "".
Split = frozenset[tuple[str, str]]


class Setup(NamedTuple):
    """A guarded branch, or a function whose result is kept, by a cache, a `defaultdict` or a property."""

    function: tuple[str, int]  # see `name_of`
    tested: frozenset[str]  # the names in the guard's test. For a `cached_property`, its own and "self".
    writes: frozenset[str]  # the containers that it may add to
    assigns: frozenset[str]  # the variables and parts that it may set
    seeds: bool  # whether it may seed a global generator


class Reached(NamedTuple):
    """What a task can reach that may make generators."""

    setups: tuple[Setup, ...] = ()
    imports: tuple[str, ...] = ()  # the user's modules that the driver has not imported
    split: Split = frozenset()


class Count(NamedTuple):
    """Where a request stands among the calls that reach one setup or import. It travels as a plain tuple."""

    number: int  # of its first call
    overruled: tuple[str, ...]  # the modules whose global generator the driver has seeded since the setup
    # If the setup fills by key and the driver knows each call's: the number of the first call with that key.
    first_with_key: tuple[int, ...]


class Numbers(NamedTuple):
    """Of a request's first call, for the generators in each kind of place. It travels as a plain tuple."""

    reached: bytes  # a pickled `Reached`
    initialized: int | None
    counts: tuple[Any, ...]  # a `Count` for each setup, and then for each import
    in_arguments: dict[places.Place, int]  # for each slot that `in_arguments` finds


def words_of(plan: Plan) -> set[str]:
    """Those in its code, and the true names of the functions that it has imported under others."""
    held = (name.removeprefix(RANDOM) for name in plan.named if name.startswith(RANDOM))
    return set(held).union(*(bytecode.facts(code).words for code in plan.code.everything))


def may_make_one(words: Set[str], *, splits: bool) -> bool:
    makers = _MAKERS | {"key", "PRNGKey"} if splits else _MAKERS
    return not makers.isdisjoint(words) or any("seed" in word.lower() for word in words)


def name_of(code: types.CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno


def maker(keeper: Any) -> types.CodeType | None:
    """The code whose results a `functools.cache`, a `defaultdict` or a `cached_property` keeps."""
    attribute = _MAKER_ATTRIBUTES.get(type(keeper))
    function = getattr(keeper, attribute) if attribute else None
    return function.__code__ if type(function) is types.FunctionType else None


def has_method(obj: object, qualified_name: str) -> bool:
    return any(qualified_name.startswith(f"{each.__qualname__}.") for each in type(obj).__mro__)


def fills(setup: Setup, slot: Slot) -> bool:
    """Whether `slot` is what the setup tests."""
    if places.name_of(slot.step) not in setup.tested:
        return False
    if "self" in setup.tested:
        return has_method(slot.holder, setup.function[0])
    return slot.place[1] in setup.tested or slot.read() is not ABSENT  # Any object lacks most names.


def in_arguments(call: Any, setups: Collection[Setup]) -> list[Slot]:
    """The parts of a task's function and arguments that a setup fills, as in `if self.rng is None:`."""
    is_bound = type(call[0]) in (types.MethodType, functools.partial)
    roots = tuple(call), gc.get_referents(call[0]) if is_bound else ()
    slots = inner_slots(("", ""), roots, frozenset().union(*(each.tested for each in setups)))
    return [slot for slot in slots if any(fills(each, slot) for each in setups)]
