"""Sending tasks to other processes as bytes, and reading the replies. Start at `sender.py`."""
