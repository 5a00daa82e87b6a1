"""What tasks cost, why they compiled, and how far a long job has come."""
