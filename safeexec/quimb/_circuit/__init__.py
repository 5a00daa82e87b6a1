"""What a quimb circuit means: its gates, their order, and the parameters that move them."""
