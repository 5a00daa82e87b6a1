"""The table of operations. Each has one row, which gives its reading, its value and its derivative.

To add an operation, add its row to the section that it belongs in. That is enough for it to run on a CPU,
through NumPy, and on a GPU. A kernel in `cpu/` only makes it faster.
"""

from safeexec.quimb._autodiff.table import axes, decompositions, elementwise, indexing, jax_rules, solvers
from safeexec.quimb._autodiff.table.row import Operation, Reading

TABLE: dict[str, Operation] = {
    name: row
    for section in (axes, jax_rules, decompositions, elementwise, indexing, solvers)
    for name, row in section.ROWS.items()
}

#: For each of JAX's primitives that the engine reads: the kinds of dtype of its first operand, and how.
READINGS: dict[str, tuple[str, Reading]] = {
    primitive: (row.kinds, reading) for row in TABLE.values() for primitive, reading in row.reads.items()
}
