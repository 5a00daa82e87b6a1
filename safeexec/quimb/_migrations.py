"""Reading the optimisers and results that earlier releases stored with all their insides."""

from quimb.tensor.optimize import Vectorizer

__all__ = ["Fields", "Vectorizer"]


class Fields:
    """Stands for a private class of an earlier release, and holds the attributes that were stored for it."""
