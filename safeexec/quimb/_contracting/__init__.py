"""Finding an order in which to contract a network, and contracting constant states in it."""
