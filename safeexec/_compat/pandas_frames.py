"""pandas copies data on write, going by a count of its holders that no pickle keeps."""

import sys
from typing import Any


def copies_on_write(obj: Any) -> bool:
    """Whether `obj` is a frame or a series that shares its data with another only until either writes."""
    pandas: Any = sys.modules.get("pandas")
    if not issubclass(type(obj), (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ()))):
        return False
    major = int(pandas.__version__.partition(".")[0])
    is_on = major >= 3 or (major == 2 and pandas.options.mode.copy_on_write is True)
    try:
        return is_on and any(block.refs.has_reference() for block in obj._mgr.blocks)
    except AttributeError:  # Without these private names it may, so its arrays travel as copies.
        return True
