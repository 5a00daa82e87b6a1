"""Tensor-network optimisation that compiles and steps quickly."""

from safeexec.quimb._energy.expectation import Expectation, expectation
from safeexec.quimb._optimizer.optimizer import TNOptimizer
from safeexec.quimb._sweep import SweepResult, sweep

__all__ = ["Expectation", "SweepResult", "TNOptimizer", "expectation", "sweep"]
