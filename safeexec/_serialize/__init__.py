"""Taking objects apart and putting them back together. Knows nothing of executors.

    pickling/       `serializer` pickles one stream, and each wrapper in it once, into a blob.
                    `pickler` asks `classification` how an object travels, and then calls a reducer.
                    `identity` gives the keys under which a worker keeps an unchanged object.
    reducers/       how each kind of object is taken apart and rebuilt
    loading/        a load in progress, and the cache of blobs that it draws on
    inspecting/     `walk` for graphs of objects, `bytecode` for code, `watch` for changes in this process,
                    `digests` for values across processes, and `object_parts` for `fingerprint` and `explain`
    handles         objects that are sent once
    names           what travels by reference
    stored, spec    `dumps` and `loads`

A wrapper is a jit, or anything else that is sent once and stays loaded. Stored bytes name the functions that
rebuild objects. Those keep their signatures, and get a row in `migrations` when they move.
"""
