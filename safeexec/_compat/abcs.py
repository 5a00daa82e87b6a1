"""Private names of `abc`, which has no public way to list what was registered."""

import abc
import functools
import weakref


def virtual_subclasses(cls: type) -> list[type]:
    """The classes given to `cls.register`."""
    if "_abc_impl" not in vars(cls):
        return []
    found = (reference() for reference in vars(abc)["_get_dump"](cls)[0])
    return sorted((each for each in found if each is not None), key=lambda each: each.__qualname__)


def virtual_bases(cls: type) -> list[type]:
    """The abstract classes that `cls` was registered with."""
    found = (reference() for reference in _registrations(abc.get_cache_token()).get(id(cls), ()))
    return [base for base in found if base is not None and cls in virtual_subclasses(base)]


@functools.lru_cache(1)
def _registrations(_token: object) -> dict[int, list[weakref.ref[type]]]:
    """The bases of each registered class, by its `id`. The token changes with each registration."""
    found: dict[int, list[weakref.ref[type]]] = {}
    classes, seen = [object], set()
    for cls in classes:
        if id(cls) not in seen:
            seen.add(id(cls))
            classes += type.__subclasses__(cls)
            for member in virtual_subclasses(cls) if issubclass(type(cls), abc.ABCMeta) else ():
                found.setdefault(id(member), []).append(weakref.ref(cls))
    return found
