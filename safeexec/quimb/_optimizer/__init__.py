"""`TNOptimizer`, which hands quimb's minimisers a `handler`.

`tracing` turns the user's `objective` into terms of a graph, `parts` differentiates and plans them, and a
`share` of the parts runs at each step, here or on a worker.
"""
