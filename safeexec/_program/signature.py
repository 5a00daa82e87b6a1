"""What a program takes and returns, and converting between those pytrees and flat lists of arrays."""

import json
from collections.abc import Sequence
from typing import Any

import jax

from safeexec._errors import FormatError, InputError
from safeexec._jax import compat, jit_and_pmap
from safeexec._program import array_types, flat, limits, treedefs
from safeexec._program.array_types import ArrayType

FIELDS = ("arguments", "static", "results", "constraints")


class Signature:
    """Made from the JSON values of `FIELDS`."""

    def __init__(self, fields: dict[str, Any], samples: treedefs.Samples) -> None:
        self.fields = {name: fields[name] for name in FIELDS}
        self.samples = samples
        treedefs.check(fields["results"])
        for constraint in fields["constraints"]:
            array_types.check_sizes(constraint)
        scope = jax.export.SymbolicScope(tuple(fields["constraints"]))
        self.inputs = [ArrayType.parse(text, scope) for text in treedefs.leaves(fields["arguments"])]
        self.outputs = [ArrayType.parse(text, scope) for text in treedefs.leaves(fields["results"])]
        self._static = {int(position): json.dumps(value) for position, value in fields["static"].items()}
        if not all(0 <= position < len(fields["arguments"]) + len(self._static) for position in self._static):
            raise ValueError("a static argument is out of range")
        self._arity = len(fields["arguments"])
        self._outline = treedefs.outline(fields["arguments"])
        self._last: tuple[Any, Any, list[str]] | None = None

    def flatten(self, args: Sequence[Any]) -> tuple[list[Any], Any]:
        """The arguments as checked arrays, and the structure that the results will have."""
        if self._static and len(args) == self._arity + len(self._static):
            for position, frozen in self._static.items():
                if json.dumps(treedefs.encode_value(args[position])) != frozen:
                    raise InputError(
                        f"Static argument {position} was frozen as {frozen}, not {args[position]!r}. "
                        "Freeze a Program for each value."
                    )
            args = [arg for position, arg in enumerate(args) if position not in self._static]
        values, structure = jax.tree.flatten(list(args))
        last = self._last
        if last is None or last[0] != structure:
            paths = [f"args{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(list(args))]
            last = self._last = structure, self._result_structure(structure), paths
        sizes: dict[str, Any] = {}
        triples = zip(values, self.inputs, last[2], strict=True)
        return [array_types.conform(value, leaf, sizes, path) for value, leaf, path in triples], last[1]

    def _result_structure(self, structure: Any) -> Any:
        samples = dict(self.samples)
        given = treedefs.outline(treedefs.encode(structure, iter("*" * structure.num_leaves), samples))
        if given != self._outline:
            raise InputError(
                f"The Program takes arguments with the pytree structure {self._outline}, not {given}. Pass "
                "them by position, built like the examples that it was frozen with."
            )
        return treedefs.decode(self.fields["results"], samples)

    def unflatten(self, structure: Any, arrays: Sequence[Any]) -> Any:
        values = [leaf.from_raw(x) for leaf, x in zip(self.outputs, arrays, strict=True)]
        try:
            return structure.unflatten(values)
        except Exception as error:
            raise FormatError(
                f"The Program's results do not fit the classes that its header names: {error!r}. Freeze it "
                "again with the classes as they are now."
            ) from error


def trace(function: Any, examples: Sequence[Any]) -> tuple[Signature, flat.FlatFunction]:
    static: set[int] = set()
    if jit_and_pmap.kind_of(function) == "jit":
        # The other options are about dispatch and placement, which are the caller's business.
        function, options = compat.jit_parts(function) or (function.__wrapped__, function.__getstate__())
        count = len(examples)
        static = {index % count for index in options.get("static_argnums", ()) if -count <= index < count}
    structure: Any
    values, structure = jax.tree.flatten([arg for index, arg in enumerate(examples) if index not in static])
    inputs = [ArrayType.of(value) for value in values]
    traced: list[tuple[Any, list[ArrayType]]] = []

    def on_arrays(*arrays: Any) -> list[Any]:
        dynamic = iter(
            structure.unflatten([leaf.from_raw(x) for leaf, x in zip(inputs, arrays, strict=True)])
        )
        result = function(*(arg if index in static else next(dynamic) for index, arg in enumerate(examples)))
        results, result_structure = jax.tree.flatten(result)
        traced.append((result_structure, [ArrayType.of(value) for value in results]))
        return [leaf.to_raw(value) for leaf, value in zip(traced[-1][1], results, strict=True)]

    frozen = flat.export(on_arrays, [leaf.aval() for leaf in inputs])
    result_structure, outputs = traced[0]
    for each in (structure, result_structure):
        limits.check_pytree(each)
    samples: treedefs.Samples = {}
    fields = {
        "arguments": treedefs.encode(structure, map(str, inputs), {}),
        "static": {str(index): treedefs.encode_value(examples[index]) for index in sorted(static)},
        "results": treedefs.encode(result_structure, map(str, outputs), samples),
        "constraints": array_types.constraints(inputs),
    }
    limits.check_text(json.dumps(fields))
    return Signature(fields, samples), frozen
