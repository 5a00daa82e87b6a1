"""A run's state on disk: JSON, with a version and a checksum."""

import hashlib
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from safeexec._errors import FormatError, InputError, InputTypeError
from safeexec._system.files import write_atomically
from safeexec.quimb import _migrations
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.problem_identity import fixed_gates, problem_digest
from safeexec.quimb._sweep.run_state import State
from safeexec.quimb._sweep.search import Search

_FORMAT = "safeexec.sweep"
_VERSION = 2

# The size has room for over ten million updates. A real checkpoint has only four JSON lists and objects, so
# counting brackets first keeps a file with deep nesting from the parser.
_MOST_BYTES = 256 << 20
_MOST_CONTAINERS = 64
_START_AFRESH = "Give another path, or delete the file to start afresh."


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"checkpoint must be a path, not {type(path).__name__}.")
    absolute = Path(path).absolute()
    if (absolute.exists() and not absolute.is_file()) or not absolute.parent.is_dir():
        raise InputError(f"checkpoint={str(path)!r} must name a file in a directory that exists.")
    return absolute


class Checkpoint:
    """A problem is known by a digest of its circuit, of what moves, and of its terms or target."""

    def __init__(self, path: Path, variables: Variables, goal_digest: str) -> None:
        self._path, self._variables, self._order = path, variables, variables.by_name()
        circuit = problem_digest(variables, described=fixed_gates(variables.ansatz.circuit))
        self._problem = _digest([circuit, goal_digest])

    def save(self, state: State, losses: list[float]) -> None:
        run = {
            "problem": self._problem,
            "point": state.point[self._order].tolist(),
            "objective": state.objective,
            "sweeps": state.sweeps,
            "restarts": state.restarts,
            "fall": None if math.isinf(state.fall) else state.fall,
            "losses": losses[: state.updates + 1],
        }
        document = {"format": _FORMAT, "version": _VERSION, "sha256": _digest(run), "run": run}
        write_atomically(self._path, json.dumps(document).encode() + b"\n")

    def load(self, search: Search) -> tuple[State, list[float]] | None:
        """The stored state and losses, or None if nothing is stored yet."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if not size:  # As left by `mkstemp`. A save never leaves an empty file.
            return None
        if size > _MOST_BYTES:
            raise self._beyond(f"is larger than {_MOST_BYTES >> 20} MiB")
        version, run = self._parse(self._path.read_bytes())
        point, objective = np.array(run["point"], dtype=float), None
        if len(point) == len(self._order):
            if version == 1:
                objective = _migrations.objective_of_checkpoint_1(run, self._variables, search, _digest)
            elif run["problem"] == self._problem:
                point, objective = point[np.argsort(self._order)], run["objective"]
        if objective is None:
            raise InputError(
                f"The checkpoint {self._path} belongs to another problem: its circuit, free gates, terms "
                f"or target differ. {_START_AFRESH}"
            )
        losses, fall = run["losses"], math.inf if run["fall"] is None else run["fall"]
        return State(point, objective, len(losses) - 1, run["sweeps"], run["restarts"], fall), losses

    def _beyond(self, limit: str) -> FormatError:
        return FormatError(f"{self._path} {limit}, so it is not a sweep checkpoint. {_START_AFRESH}")

    def _parse(self, data: bytes) -> tuple[int, Any]:
        if data.count(b"[") + data.count(b"{") > _MOST_CONTAINERS:
            raise self._beyond(f"holds or nests more than {_MOST_CONTAINERS} lists and objects")
        version, cause = None, "its fields are not a checkpoint's"
        try:
            document = json.loads(data)
            version = document["version"] if document["format"] == _FORMAT else None
            is_known = version in range(1, _VERSION + 1)
            if is_known and document["sha256"] != _digest(document["run"]):
                cause = "its values have changed since it was written"
            elif is_known and _is_sound(document["run"], version):
                return document["version"], document["run"]
        except ValueError as error:
            cause = f"it is not JSON ({error})"
        except (KeyError, TypeError):
            pass
        if type(version) is int and version > _VERSION:
            raise FormatError(
                f"The checkpoint {self._path} has format version {version}, newer than the "
                f"version {_VERSION} that this release reads. Upgrade safeexec."
            )
        raise FormatError(f"{self._path} is corrupt, or is not a sweep checkpoint: {cause}. {_START_AFRESH}")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_sound(run: Any, version: Any) -> bool:
    """Check the fields' types. The checksum catches damage, but any program could have written it."""
    point, losses, fall = run["point"], run["losses"], 0.0 if run["fall"] is None else run["fall"]
    name, probe = (run["layout"], run["probe"]) if version == 1 else (run["problem"], 0.0)
    return (
        isinstance(name, str)
        and all(type(values) is list and values for values in (point, losses))
        and all(
            type(value) is float and math.isfinite(value)
            for value in itertools.chain(point, losses, (probe, run["objective"], fall))
        )
        and _is_count(run["sweeps"])
        and _is_count(run["restarts"])
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
