"""Tensor-network optimisation that compiles and steps quickly."""

from safeexec.quimb._optimizer.optimizer import TNOptimizer

__all__ = ["TNOptimizer"]
