"""quimb's mapping between variables and one real vector, with a quicker way back."""

from typing import Any

import numpy as np
from quimb.tensor import optimize
from quimb.utils import tree_unflatten


class Vectorizer(optimize.Vectorizer):  # type: ignore[misc]
    """A step unpacks twice, and quimb's dispatch on each array's back end can take a tenth of its time."""

    def unpack(self, vector: Any = None) -> Any:
        vector = self.vector if vector is None else vector
        arrays, start = [], 0
        for info in self.infos:
            entries, start = vector[start : start + info.real_size], start + info.real_size
            numbers = entries.view(np.complex128) if info.iscomplex else entries
            arrays.append(numbers.reshape(info.shape).astype(info.dtype, copy=False))
        return tree_unflatten(arrays, self.ref_tree, lambda leaf: isinstance(leaf, optimize.ArrayInfo))
