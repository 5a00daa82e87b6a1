"""The engine for CPUs: a graph becomes a list of calls to small kernels, and nothing is compiled for it.

`planner` chooses a kernel for each node, with `layout` saying where an array's elements lie and `arena`
where the array does. `kernel_plan` runs the result. The kernels are written in `_llvm.language`, and
compiled by `linker`.
"""
