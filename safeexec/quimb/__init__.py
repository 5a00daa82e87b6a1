"""Tensor-network optimisation that compiles and steps quickly."""

from safeexec.quimb._optimizer.optimizer import TNOptimizer
from safeexec.quimb._sweep import sweep

__all__ = ["TNOptimizer", "sweep"]
