"""Tensor-network optimisation that compiles and steps quickly."""
