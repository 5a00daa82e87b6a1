"""A value that is sent to each worker once and stays there."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Resident(Generic[T]):
    """Travels like a jit: pickled when first sent, then named by its key and routed to its holder.

    Tasks on one worker see the same `value` object, so it may memoise what it derives from itself.
    """

    def __init__(self, value: T, name: str = "resident") -> None:
        self.value = value
        self.name = name
