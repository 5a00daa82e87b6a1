"""A run's state on disk: JSON, with a version and a checksum."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from safeexec._errors import FormatError, InputError, InputTypeError
from safeexec._system.files import write_atomically
from safeexec.quimb._sweep.state import State

_FORMAT = "safeexec.sweep"
_VERSION = 1


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"checkpoint must be a path, not {type(path).__name__}.")
    absolute = Path(path).absolute()
    if absolute.is_dir() or not absolute.parent.is_dir():
        raise InputError(f"checkpoint={str(path)!r} must name a file in a directory that exists.")
    return absolute


class Checkpoint:
    """A problem is known by its `layout` of variables, and by `probe`, its objective at a fixed point.

    Unlike a hash of the tensors, the probe does not depend on index names, gauge or rounding.
    """

    def __init__(self, path: Path, layout: object, probe: float, scale: float) -> None:
        self._path, self._layout, self._probe, self._scale = path, _digest(layout), probe, scale

    def save(self, state: State, losses: list[float]) -> None:
        run = {
            "layout": self._layout,
            "probe": self._probe,
            "point": state.point.tolist(),
            "objective": state.objective,
            "sweeps": state.sweeps,
            "restarts": state.restarts,
            "fall": None if math.isinf(state.fall) else state.fall,
            "losses": losses[: state.updates + 1],
        }
        document = {"format": _FORMAT, "version": _VERSION, "sha256": _digest(run), "run": run}
        write_atomically(self._path, json.dumps(document).encode() + b"\n")

    def load(self) -> tuple[State, list[float]] | None:
        """The stored state and losses, or None if nothing is stored yet."""
        data = self._path.read_bytes() if self._path.exists() else b""
        if not data:  # As left by `mkstemp`. A save never leaves an empty file.
            return None
        run = self._parse(data)
        same_probe = math.isclose(run["probe"], self._probe, rel_tol=1e-10, abs_tol=1e-10 * self._scale)
        if run["layout"] != self._layout or not same_probe:
            raise InputError(
                f"The checkpoint {self._path} belongs to another problem: its circuit, free gates, terms "
                "or target differ. Give another path, or delete the file to start afresh."
            )
        losses, fall = run["losses"], math.inf if run["fall"] is None else run["fall"]
        point = np.array(run["point"], dtype=float)
        return State(point, run["objective"], len(losses) - 1, run["sweeps"], run["restarts"], fall), losses

    def _parse(self, data: bytes) -> Any:
        try:
            document = json.loads(data)
            is_ours = document["format"] == _FORMAT
            is_newer = is_ours and document["version"] > _VERSION
            if is_ours and document["version"] == _VERSION and document["sha256"] == _digest(document["run"]):
                return document["run"]
        except (ValueError, KeyError, TypeError):
            is_newer = False
        if is_newer:
            raise FormatError(
                f"The checkpoint {self._path} has format version {document['version']}, newer than the "
                f"version {_VERSION} that this release reads. Upgrade safeexec."
            )
        raise FormatError(
            f"{self._path} is corrupt, or is not a sweep checkpoint. "
            "Give another path, or delete the file to start afresh."
        )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
