"""The messages between driver and worker, and the driver's state that goes with a task."""
