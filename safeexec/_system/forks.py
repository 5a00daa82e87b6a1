"""The one place where state is renewed after a fork.

A fork copies a lock as it is, though the thread that held it is gone. It also copies records of threads,
children and files that remain the parent's.
"""

import abc
import os
import weakref


class PerProcess(abc.ABC):
    """An object with attributes that a forked child must not inherit. Others are set in `__init__`."""

    def __init__(self) -> None:
        self.renew()
        _objects[id(self)] = self

    @abc.abstractmethod
    def renew(self) -> None:
        """Set those attributes. Called when the object is made, and again in each forked child."""


_objects: weakref.WeakValueDictionary[int, PerProcess] = weakref.WeakValueDictionary()


def _renew_all() -> None:
    for each in list(_objects.values()):
        each.renew()


os.register_at_fork(after_in_child=_renew_all)
