"""A dask cluster, with each task pinned to the worker that the router chose."""
