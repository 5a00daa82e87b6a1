"""What a worker is told about the user's modules: their sources, and the variables that a task reaches."""

import enum
import types
from typing import Any, NamedTuple

from safeexec._state.values import ABSENT

# From an object to one that it holds: an attribute's name, or "item", "cell" or "slot" and a key.
Step = str | tuple[str, Any]
# A module's name, then the steps from that module to a variable.
Place = tuple[Any, ...]


class Source(NamedTuple):
    name: str
    text: bytes
    path: str | None
    search_path: tuple[str, ...] | None  # a package's `__path__`
    edition: bytes  # changes when the driver runs the module again
    instance: int  # changes when the driver makes a new module of this name
    edited: bool  # whether the text is not what the driver ran, so that the variables must make up for it
    imports: tuple[str, ...]


class Variable(NamedTuple):
    place: Place
    key: bytes | None  # None if the value cannot be pickled
    data: bytes | None  # None if it is large, and so in the blob with that key
    shape: str  # the name of its type, or for a class all that its attributes do not show
    address: int  # equal for variables that share one object
    defines: bool  # whether the data is a definition, which elsewhere goes by this variable's name
    linked: bool  # whether the data names anything in the user's modules
    changed: bool  # whether the driver has been seen to change it
    assigned: bool  # whether the task's code assigns to a variable of this name

    @property
    def version(self) -> tuple[bytes | None, str]:
        return self.key, self.shape


class Manifest(NamedTuple):
    sources: bytes  # the key of a blob that holds a list of them
    variables: list[Variable]
    traced: frozenset[Place]  # those that a jit may have built into a trace
    memoised: frozenset[Place]  # those that the results in a `functools.cache` may depend on
    keys: dict[Place, bytes | None]  # of every variable, and the edition of every module


ABSENT_KEY = b"absent"


def read(holder: Any, step: Step, default: Any = ABSENT) -> Any:
    """Runs none of the user's code."""
    try:
        if isinstance(step, str):
            return vars(holder)[step]
        kind, key = step
        if kind == "item":
            return dict.get(holder, key, default) if isinstance(holder, dict) else holder[key]
        return holder.__closure__[key].cell_contents if kind == "cell" else getattr(holder, key)
    except (LookupError, TypeError, ValueError, AttributeError):
        return default


def write(holder: Any, step: Step, value: Any) -> None:
    """`ABSENT` deletes."""
    if isinstance(step, str) and isinstance(holder, type):
        type.__delattr__(holder, step) if value is ABSENT else type.__setattr__(holder, step, value)
    elif isinstance(step, str) or step[0] == "item":
        table, key = (vars(holder), step) if isinstance(step, str) else (holder, step[1])
        if value is ABSENT:
            del table[key]
        else:
            table[key] = value
    elif step[0] == "slot":
        setattr(holder, step[1], value)
    elif value is ABSENT:
        del holder.__closure__[step[1]].cell_contents
    else:
        holder.__closure__[step[1]].cell_contents = value


def label(place: Place) -> str:
    steps = (f".{step}" if isinstance(step, str) else f"[{step[1]!r}]" for step in place[1:])
    return f"{place[0]}{''.join(steps)}"


def shape_of(obj: Any) -> str:
    if obj is ABSENT:
        return "nothing"
    if not isinstance(obj, type):
        return type(obj).__qualname__
    members: Any = obj.__members__ if isinstance(obj, enum.EnumType) else {}
    values = {name: each.value for name, each in members.items() if type(each.value) in (int, float, str)}
    fields = [list(vars(obj).get(name, ())) for name in ("__dataclass_fields__", "_fields")]
    slots = [name for name, each in vars(obj).items() if isinstance(each, types.MemberDescriptorType)]
    lineage = [each.__qualname__ for each in (type(obj), *obj.__mro__)]
    return f"class {lineage, [*members], values, fields, slots}"
