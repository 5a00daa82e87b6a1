"""Taking objects apart and putting them back together. Knows nothing of executors.

Stored `dumps` bytes name the public functions of these modules that rebuild objects, so those functions
keep their module, name and signature.
"""
