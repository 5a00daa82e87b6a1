"""The route that contracts tensor networks."""
