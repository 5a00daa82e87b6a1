"""The route that simulates a state vector."""
