"""What the generators of problems and of losses share."""

import sys
import traceback
import warnings


def pick(rng, options):
    return options[rng.integers(len(options))]


def check_many(check):
    """Call `check` with each seed that the command line asks for, and report those that fail."""
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    failed = []
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception as error:
            failed.append(seed)
            print(seed, "".join(traceback.format_exception(error)[-4:]), flush=True)
    print(f"{len(failed)} of {count} failed: {failed}")
    sys.exit(bool(failed))
