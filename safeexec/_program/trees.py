"""Pytree structures as JSON, so that they can be read and checked without the classes that made them.

A leaf is a string, `None` is null and a list is a list. Anything else is an object: `{"tuple": children}`,
`{"dict": children, "keys": keys}`, or a `"node"` with its class's name, static data and children.
"""

import collections
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

import jax

from safeexec._errors import InputError
from safeexec._jax import compat
from safeexec._serialize.fingerprint import fingerprint

# The class and static data of custom nodes met in this process, by the text that describes them.
Samples = dict[str, tuple[type, Any]]


def encode_value(value: Any) -> Any:
    """Plain data as it is. Anything else as a fingerprint, which can be compared but not rebuilt."""
    if type(value) in (type(None), bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        items = [encode_value(item) for item in value]
        return items if type(value) is list else {"tuple": items}
    return {"fingerprint": fingerprint(value)[:32]}


def _decode_value(data: Any) -> Any:
    if isinstance(data, list):
        return [_decode_value(item) for item in data]
    return tuple(_decode_value(data["tuple"])) if isinstance(data, dict) else data


def encode(structure: Any, leaves: Iterator[Any], samples: Samples) -> Any:
    node = structure.node_data()
    if node is None:
        return next(leaves)
    cls, data = node
    children = [encode(child, leaves, samples) for child in structure.children()]
    if cls is type(None):
        return None
    if cls is list:
        return children
    if cls is tuple:
        return {"tuple": children}
    head: dict[str, Any]
    if cls is dict:
        head = {"keys": encode_value(data)}
    elif issubclass(cls, tuple) and not compat.is_registered_pytree(cls):
        head = {"node": cls.__name__, "module": cls.__module__, "fields": list(cls._fields)}
    else:
        head = {"node": cls.__name__, "module": cls.__module__, "data": encode_value(data)}
    samples[_identify(head)] = node
    return {**head, "dict" if cls is dict else "children": children}


def _identify(node: dict[str, Any]) -> str:
    return json.dumps({key: node[key] for key in ("node", "keys", "fields", "data") if key in node})


def _children(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return next(list(node[key]) for key in ("tuple", "dict", "children") if key in node)
    return list(node or ())


def leaves(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    else:
        for child in _children(node):
            yield from leaves(child)


def outline(node: Any) -> str:
    """The structure without the types of its leaves. Equal for trees that a program takes alike."""
    if isinstance(node, str):
        return "*"
    if node is None:
        return "None"
    inside = ", ".join(map(outline, _children(node)))
    if isinstance(node, list):
        return f"[{inside}]"
    return f"({inside})" if "tuple" in node else f"{_identify(node)}({inside})"


def decode(node: Any, samples: Samples) -> Any:
    """The structure. Its classes must be among `samples` or already loaded: nothing is imported."""
    if isinstance(node, str):
        return jax.tree.structure(0)
    if node is None or isinstance(node, list) or "tuple" in node:
        data: Any = (tuple if isinstance(node, dict) else type(node), None)
    else:
        data = samples.get(_identify(node)) or _find(node, samples)
    children = [decode(child, samples) for child in _children(node)]
    return jax.tree_util.PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, data, children)


def _find(node: dict[str, Any], samples: Samples) -> tuple[Any, Any]:
    name = node.get("node", "dict")
    loaded = getattr(sys.modules.get(node.get("module", "builtins")), "__dict__", {}).get(name)
    if "fields" in node:
        fields = tuple(node["fields"])
        return loaded if getattr(loaded, "_fields", None) == fields else _named_tuple(name, fields), None
    registered = [cls for cls in compat.registered_pytree_classes() if cls.__name__ == name]
    given = {cls for cls, _ in samples.values()}
    classes = [c for c in registered if c in given] or [c for c in registered if c is loaded] or registered
    data = node.get("keys", node.get("data"))
    if len(classes) != 1 or '"fingerprint"' in json.dumps(data):
        raise InputError(
            f"The Program returns a {name}, which it cannot build here: it needs one registered pytree class "
            "of that name with plain static data, or one like it among the arguments. Import the class, or "
            "freeze a function that returns tuples and dicts."
        )
    return classes[0], _decode_value(data)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields)
