"""Runs a graph of array operations and its derivatives, on a CPU without compiling anything for it.

    jaxpr --reader--> graph --reverse--> graph with its backward pass --native--> plan --> kernels
                        ^                                            \\
                       ops                                            --xla--> one executable, for a GPU

`semantics` says what each op computes. What has no op stays a `foreign` node, which XLA runs. `partition`
groups the terms of a sum for threads and workers.
"""

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.cpu.plan import LoadedPlan, Plan
from safeexec.quimb._autodiff.cpu.planner import make_plan
from safeexec.quimb._autodiff.graph import Graph, Node
from safeexec.quimb._autodiff.reader import read_function
from safeexec.quimb._autodiff.reverse import gradients

__all__ = ["Graph", "LoadedPlan", "Node", "Plan", "gradients", "make_plan", "ops", "read_function"]
