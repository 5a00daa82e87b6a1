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
from safeexec._jax import compat, pytrees
from safeexec._serialize.inspecting.fingerprint import fingerprint

# The class and static data of custom nodes met in this process, by the text that describes them.
Samples = dict[str, tuple[type, Any]]

_FORMS = ({"tuple"}, {"dict", "keys"}, *({"node", "module", "children", own} for own in ("fields", "data")))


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
    elif issubclass(cls, tuple) and not pytrees.is_registered(cls):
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


def check(node: Any) -> None:
    """Raise ValueError unless `node` is as `encode` writes it. JAX builds a structure without a check."""
    if isinstance(node, str) or node is None:
        return
    if not isinstance(node, list):
        if node.keys() not in _FORMS:
            raise ValueError(f"a pytree node has the entries {list(node)[:8]}")
        for name, value in node.items():
            if name != "data" and not isinstance(value, str if name in ("node", "module") else list):
                raise ValueError(f"a pytree node's {name!r} is a {type(value).__name__}")
        if "fields" in node:
            _named_tuple(node["node"], tuple(node["fields"]))
        labels = node.get("keys", node.get("fields"))
        if labels is not None and len(labels) != len(_children(node)):
            raise ValueError("a pytree node's keys and children differ in number")
        if _is_plain(data := node.get("keys", node.get("data"))):
            _decode_value(data)
    for child in _children(node):
        check(child)


def _is_plain(data: Any) -> bool:
    return '"fingerprint"' not in json.dumps(data)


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
    given = {cls for cls, _ in samples.values()}
    known = {cls for cls in (*given, loaded) if isinstance(cls, type) and jax.tree_util.is_tree_node(cls)}
    registered = [cls for cls in known.union(compat.registered_pytree_classes()) if cls.__name__ == name]
    classes = [c for c in registered if c in given] or [c for c in registered if c is loaded] or registered
    data = node.get("keys", node.get("data"))
    if len(classes) != 1 or not _is_plain(data) or not _fits(classes[0], node):
        raise InputError(
            f"The Program returns a {name}, which it cannot build here: it needs one registered pytree class "
            "of that name with plain static data, or one like it among the arguments. Import the class, or "
            "freeze a function that returns tuples and dicts."
        )
    return classes[0], _decode_value(data)


def _fits(cls: type, node: dict[str, Any]) -> bool:
    """Whether JAX can build `node` as a `cls`. JAX does not check the number of fields itself."""
    if cls in (dict, list, tuple, type(None)) or not pytrees.is_registered(cls):
        return cls is dict and "keys" in node
    data_fields, *rest = pytrees.registration(cls)
    if not isinstance(data_fields, list):
        return True
    metadata = _decode_value(node["data"])
    counts = len(node["children"]), len(metadata) if isinstance(metadata, tuple) else None
    return counts == (len(data_fields), len(rest[0]))


@functools.lru_cache(1024)
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name if name.isidentifier() else "Node", fields, rename=True)
