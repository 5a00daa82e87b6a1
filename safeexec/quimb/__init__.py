"""Tensor-network optimisation that compiles and steps quickly."""

from safeexec.quimb._energy.expectation import expectation
from safeexec.quimb._optimizer.optimizer import TNOptimizer
from safeexec.quimb._sweep import SweepResult, sweep

__all__ = ["SweepResult", "TNOptimizer", "expectation", "sweep"]
