"""The type of one array in a program's signature, written like `float32[b,3]`."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from safeexec._errors import InputError, InputTypeError
from safeexec._jax import compat

_WRITTEN = re.compile(r"(weak )?(?:key<(\w+)>|(\w+))\[(.*)\]")


def _is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def _key_implementation(dtype: Any) -> str:
    known = ("threefry2x32", "rbg", "unsafe_rbg", "threefry4x32", "philox2x32", "philox4x32")
    for name in known:
        try:
            if jax.eval_shape(lambda name=name: jax.random.key(0, impl=name)).dtype == dtype:
                return name
        except ValueError:
            continue
    raise InputError(f"A Program cannot take or return keys of type {dtype}. Use jax.random.key_data.")


def check_sizes(text: str) -> None:
    """Refuse a size such as `(a + b)^999`, which is short but would take JAX very long to expand."""
    if len(text) > 1000 or re.search(r"\^\s*\d{3}", text):
        raise ValueError("a symbolic size is too large")


class ArrayType(NamedTuple):
    shape: tuple[Any, ...]
    dtype: Any
    weak: bool = False
    key: str | None = None  # for random keys, which cross the program's boundary as their raw data

    @classmethod
    def of(cls, value: Any) -> Self:
        try:
            kind = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
        except TypeError as error:
            raise InputTypeError(
                f"A Program takes arrays and numbers, not a {type(value).__name__}. Make it static."
            ) from error
        if _is_key(kind.dtype):
            return cls(tuple(kind.shape), kind.dtype, False, _key_implementation(kind.dtype))
        return cls(tuple(kind.shape), jax.dtypes.canonicalize_dtype(kind.dtype), bool(kind.weak_type))

    @classmethod
    def parse(cls, text: str, scope: Any) -> Self:
        match = _WRITTEN.fullmatch(text)
        if match is None:
            raise ValueError(f"{text!r} is not an array type")
        weak, key, dtype, sizes = match.groups()
        check_sizes(sizes)
        shape = tuple(jax.export.symbolic_shape(sizes, scope=scope)) if sizes else ()
        if key:
            return cls(shape, jax.eval_shape(lambda: jax.random.key(0, impl=key)).dtype, False, key)
        return cls(shape, jnp.dtype(dtype), bool(weak))

    def __str__(self) -> str:
        dtype = f"key<{self.key}>" if self.key else self.dtype.name
        return f"{'weak ' * self.weak}{dtype}[{','.join(map(str, self.shape))}]"

    def aval(self) -> Any:
        if self.key is None:
            return jax.core.ShapedArray(self.shape, self.dtype, weak_type=self.weak)
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), self.dtype))
        return jax.core.ShapedArray((*self.shape, *data.shape), data.dtype)

    def to_raw(self, value: Any) -> Any:
        return jax.random.key_data(value) if self.key else value

    def from_raw(self, value: Any) -> Any:
        return jax.random.wrap_key_data(value, impl=self.key) if self.key else value


def constraints(leaves: Iterable[ArrayType]) -> list[str]:
    symbolic = (size for leaf in leaves for size in leaf.shape if not isinstance(size, int))
    return next(map(compat.shape_constraints, symbolic), [])


def conform(value: Any, expected: ArrayType, sizes: dict[str, Any], path: str) -> Any:
    """`value` as the program takes it. `sizes` collects the values of symbolic dimensions."""
    is_number = type(value) in (bool, int, float, complex)
    if is_number and not expected.key and jnp.result_type(value, expected.dtype) == expected.dtype:
        value = np.asarray(value, expected.dtype)
    found = ArrayType.of(value)
    fits = len(found.shape) == len(expected.shape) and all(
        size == (wanted if isinstance(wanted, int) else sizes.setdefault(str(wanted), size))
        for size, wanted in zip(found.shape, expected.shape, strict=True)
    )
    if not fits or found.dtype != expected.dtype:
        bound = "".join(f", with {name} = {size}" for name, size in sizes.items())
        if fits:
            problem, advice = "dtype", "Convert it, and see that jax_enable_x64 is as it was at freeze()."
        else:
            problem, advice = "shape", "To allow several sizes, freeze with jax.export.symbolic_shape."
        raise InputError(
            f"Wrong {problem} for {path}: the Program takes {expected}{bound}, not {found}. {advice}"
        )
    return expected.to_raw(value)
