"""The private names of quimb that tracing relies on."""

from types import FrameType

from quimb.tensor import decomp

_TRUNCATION = getattr(getattr(decomp, "_trim_and_renorm_svd_result", None), "__code__", None)


def largest_bond_of(frame: FrameType) -> int | None:
    """`max_bond`, if `frame` is quimb's truncation, whose one `int()` counts the values above the cutoff.

    It keeps no more than `max_bond` of them, so all larger counts lead the same way.
    """
    bond = frame.f_locals.get("max_bond", 0) if frame.f_code is _TRUNCATION else 0
    return int(bond) if bond > 0 else None
