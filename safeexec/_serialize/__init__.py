"""Taking objects apart and putting them back together. Knows nothing of executors.

    serializer      pickles one stream, and each wrapper in it once, into a blob; `bindings` says when again
    pickler         asks `kinds` how an object travels, then one of the modules that know how:
                    `functions`, `code`, `annotations`, `classes`, `enums`, `exceptions`, `wrappers`,
                    `reducers`, `connections`, `names` (by reference) and `blobs` (large arrays)
    identity        keys, made from `digests` and `serials`, under which a worker keeps an unchanged object;
                    `returning` gives the driver its own objects back
    context         a load in progress, with its blobs from `blob_cache`
    handles         objects that are sent once: `prepickled` for workers, `substitution` for threads
    initialized     what a wrapped pool's initializer sets
    lost_updates    copies that a task changed, which `advice` warns about
    anatomy         an object as labelled parts, for `fingerprint`, `explain` and error messages
    stored, spec    `dumps` and `loads`

A wrapper is a jit, or anything else that is sent once and stays loaded. Stored `dumps` bytes name the
functions that rebuild objects. Those keep their signatures, and are listed in `stored_names`.
"""
