"""`TNOptimizer`, which hands quimb's minimisers a `handler`.

`tracing` traces the user's `objective`, and `parts` differentiates and plans that trace. At each step the
parts run through `_parallel`, here or on workers. A loss that is just an `expectation` takes the
`shortcut` instead.
"""
