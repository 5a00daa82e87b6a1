"""dask's options for a task, and which workers they allow."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from dask.base import get_annotations
from distributed.comm.addressing import get_address_host

from safeexec._errors import InputError


def read_options(of_executor: Mapping[str, Any], resources: Mapping[str, Any] | None) -> dict[str, Any]:
    """Those of `get_executor(...)`, then the annotations in force, then `resources`."""
    options = {**of_executor, **get_annotations()}
    if resources:
        options["resources"] = dict(resources)
    options.pop("pure", None)  # Running an equal call twice gives the same answer.
    options = {name: value("safeexec") if callable(value) else value for name, value in options.items()}
    for name, amount in (options.get("resources") or {}).items():
        if not (isinstance(amount, numbers.Real) and float(amount) >= 0):
            raise InputError(f"The amount of dask's resource {name!r} must be 0 or more, not {amount!r}.")
    if isinstance(options.get("workers"), str | int):
        options["workers"] = [options["workers"]]
    return {name: value for name, value in options.items() if value is not None}


def allows(options: Mapping[str, Any], address: str, worker: Mapping[str, Any]) -> bool:
    resources = options.get("resources", {}).items()
    if any(worker["resources"].get(name, 0) < amount for name, amount in resources):
        return False
    names = {address, address.rpartition("://")[2], get_address_host(address), worker["name"]}
    return not options.get("workers") or not names.isdisjoint(options["workers"])


def has_resources_left(options: Mapping[str, Any], worker: Mapping[str, Any], others: Iterable[Any]) -> bool:
    """Whether a task would start at once on a worker that has tasks with the options `others`."""
    held = [each.get("resources", {}) for each in others]
    return all(
        amount + sum(each.get(name, 0) for each in held) <= worker["resources"].get(name, 0) * (1 + 1e-9)
        for name, amount in options.get("resources", {}).items()
    )
