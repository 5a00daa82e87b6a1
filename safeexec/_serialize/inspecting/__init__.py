"""Looking at an object without sending it: its parts, its digest, and whether it has changed."""
