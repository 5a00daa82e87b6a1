"""The private names of quimb's that circuits rely on."""

from typing import Any

import quimb.tensor as qtn


def network_in(state: Any) -> Any:
    """A circuit's own network, without the copy, the cast and the reshaping that `psi` makes."""
    return state._psi if isinstance(state, qtn.Circuit) else state


class TargetHook(qtn.TNOptimizer):  # type: ignore[misc]
    """quimb's optimiser, with a say in what it takes for its target."""

    tags: Any
    shared_tags: Any
    constant_tags: Any

    def _substitute(self, tn: Any) -> Any:
        """What to optimise in the place of `tn`, with the tags already applied; or None."""
        raise NotImplementedError

    @property
    def _parsed_target(self) -> Any:
        return self._tn_opt

    def _set_tn(self, tn: Any) -> None:
        given = self.tags, self.shared_tags, self.constant_tags
        if (substitute := self._substitute(tn)) is not None:
            tn, self.tags, self.shared_tags, self.constant_tags = substitute, None, None, None
        try:
            super()._set_tn(tn)
        finally:
            self.tags, self.shared_tags, self.constant_tags = given
