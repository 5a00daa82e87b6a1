"""Runs a graph of array operations and its derivatives, on a CPU without compiling anything for it.

    jaxpr --reader--> graph --reverse--> graph with its backward pass --cpu--> plan --> kernels
                        ^                                            \\
                       ops                                            --xla--> one executable, for a GPU

`table` has a row for each operation: how it is read from a jaxpr, its value, and its derivative. What has no
row stays a "foreign" node, which XLA runs. `partition` groups the terms of a sum for threads and workers.
"""

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.cpu.kernel_plan import Plan
from safeexec.quimb._autodiff.cpu.planner import make_plan
from safeexec.quimb._autodiff.graph import Graph
from safeexec.quimb._autodiff.ops import Node
from safeexec.quimb._autodiff.reader import run_with_numpy
from safeexec.quimb._autodiff.reverse import gradients

__all__ = ["Graph", "Node", "Plan", "gradients", "make_plan", "ops", "run_with_numpy"]
