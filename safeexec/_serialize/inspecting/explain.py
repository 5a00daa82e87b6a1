"""What sending an object would involve."""

import dataclasses
import html
import sys
import types
from collections.abc import Iterator
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import object_parts
from safeexec._serialize.pickling import classification
from safeexec._serialize.reducers import code, functions, jits
from safeexec._serialize.spec import describe_options

_MAX_CHILDREN = 12
_MAX_DEPTH = 12
_LARGEST = 5
_NOTABLE_BYTES = 256


@dataclasses.dataclass
class _Branch:
    path: str
    label: str
    what: str
    how: str = "by value"
    size: int = 0
    children: list["_Branch"] = dataclasses.field(default_factory=list)
    is_data: bool = False  # rather than a function, or a holder of one
    important: bool = False

    def line(self) -> str:
        cost = "" if self.how.startswith(("CANNOT", "as above")) else f", {format_size(self.size)}"
        return f"{self.label}: {self.what} [{self.how}{cost}]"


def format_size(size: int) -> str:
    if size < 10_000:
        return f"{size} bytes"
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:.1f} MB"


class Explanation:
    """A tree, as text and in a notebook. One that is dropped unread prints itself."""

    def __init__(self, text: str) -> None:
        self._text, self._read = text, False

    def __repr__(self) -> str:
        self._read = True
        return self._text

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def __del__(self) -> None:
        if not self._read:
            print(self)


def explain(obj: object) -> Explanation:
    """Show what would be sent for `obj`: jits and their options, sizes, and what cannot be sent.

    A bare call prints it, or shows it in a notebook. `str()` of the result is the text.
    """
    root = _Survey().node(obj, "obj", "obj")
    lines = list(_draw(root, "", "", 0))
    largest = sorted(_data_nodes(root), key=lambda node: -node.size)[:_LARGEST]
    if largest:
        lines += ["", "Largest captured objects:"]
        lines += [f"  {format_size(node.size):>10}  {node.path}: {node.what}" for node in largest]
    culprits = list(object_parts.culprits([("obj", obj)]))
    if culprits:
        lines += ["", "Cannot be sent:"]
        lines += [f"  {c.path}, a {type(c.obj).__name__}: {c.fix()}" for c in culprits]
    return Explanation("\n".join(lines))


class _Survey:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, str]] = {}

    def node(self, obj: Any, path: str, label: str, depth: int = 0) -> _Branch:
        node = _Branch(path, label, describe(obj))
        if type(obj) in classification.ATOMS:
            node.size, node.is_data = len(code.marshal_value(obj)), True
            return node
        if id(obj) in self._seen and type(obj) is not tuple:
            node.how = f"as above, at {self._seen[id(obj)][1]}"
            return node
        try:
            parts = object_parts.take_apart(obj)
        except Exception:
            node.how, node.important = "CANNOT BE SENT", True
            return node
        if parts.name is not None:
            name = ".".join(filter(None, parts.name))
            node.how, node.size = f"by reference to {name}", len(name)
            node.important = parts.kind in ("jit", "pmap")
            return node
        self._seen[id(obj)] = obj, path
        if _is_array(obj) and not getattr(obj.dtype, "hasobject", False):
            node.size, node.is_data = int(obj.nbytes), True
            return node
        children = parts.children
        if kind := jits.kind_of(obj):
            node.how, node.important = "by value, kept on the workers", True
            if kind in ("jit", "pmap", "numba"):
                node.what += describe_options(jits.take_apart(obj, kind).options)
            children = children if kind == "library jit" else children[:1]
        elif parts.kind == "function" and not names.is_jax(functions.library_of(obj)):
            node.size = len(code.marshalled(obj.__code__).data)
        if depth < sys.getrecursionlimit() // 4:
            for name, child in children:
                node.children.append(self.node(child, path + name, name.lstrip(".") or "of", depth + 1))
        node.size += sum(child.size for child in node.children)
        node.important = node.important or any(child.important for child in node.children)
        holds_code = any(not c.is_data and c.how.startswith("by value") for c in node.children)
        node.is_data = not kind and parts.kind not in ("function", "class") and not holds_code
        return node


def _is_array(obj: Any) -> bool:
    from_library = type(obj).__module__.startswith(("numpy", "jax"))
    return from_library and hasattr(obj, "dtype") and isinstance(getattr(obj, "nbytes", None), int)


def describe(obj: Any) -> str:
    if kind := jits.kind_of(obj):
        return f"{kind} {jits.label(obj)}"
    if isinstance(obj, types.FunctionType):
        library = functions.library_of(obj)
        return f"{'JAX transform of' if names.is_jax(library) else 'function'} {jits.label(obj)}"
    if isinstance(obj, type | types.ModuleType):
        return f"{'class' if isinstance(obj, type) else 'module'} {obj.__name__}"
    if type(obj) in (bool, int, float, complex, type(None)):
        return type(obj).__name__ if type(obj) is int and obj.bit_length() > 64 else repr(obj)
    if _is_array(obj):
        return f"array {obj.dtype}{list(obj.shape)}"
    length = f" of length {len(obj)}" if type(obj) in (list, tuple, dict, set, str, bytes) else ""
    return type(obj).__name__ + length


def _draw(node: _Branch, branch: str, indent: str, depth: int) -> Iterator[str]:
    yield branch + node.line()
    children = [c for c in node.children if c.important or not _is_plumbing(c)]
    if not node.important and (depth >= _MAX_DEPTH or (node.is_data and depth > 0)):
        return
    wanted = sorted(children, key=lambda child: -child.size)[:_MAX_CHILDREN]
    shown = [child for child in children if child.important or any(child is each for each in wanted)]
    hidden = len(children) - len(shown)
    for index, child in enumerate(shown):
        last = index == len(shown) - 1 and not hidden
        yield from _draw(
            child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  "), depth + 1
        )
    if hidden:
        yield f"{indent}└─ and {hidden} smaller parts"


def _is_plumbing(node: _Branch) -> bool:
    return node.label.startswith(("keys()", "__reduce__()[0]", "__module__", "__doc__", "__bases__"))


def _data_nodes(node: _Branch) -> Iterator[_Branch]:
    """The largest pieces of plain data, named as closely as one piece accounts for most of its holder."""
    if node.is_data and not any(2 * child.size > node.size for child in node.children):
        if node.size >= _NOTABLE_BYTES:
            yield node
        return
    for child in node.children:
        yield from _data_nodes(child)
