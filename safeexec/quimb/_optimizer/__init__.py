"""`TNOptimizer`: `problem` traces the losses, `programs` lowers them, `handler` runs them each step."""
