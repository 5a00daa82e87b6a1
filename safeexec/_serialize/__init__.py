"""Taking objects apart and putting them back together. Knows nothing of executors.

Stored `dumps` bytes name the functions that rebuild objects. Those keep their signatures, and are listed in
`stored_names`.
"""
