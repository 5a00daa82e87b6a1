"""Says which of the user's lines used a traced array as if it were a plain one."""

import contextlib
import traceback
from collections.abc import Iterator

import jax

from safeexec._errors import InputTypeError
from safeexec.quimb._captures import is_framework

TRACER_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError


def _place(error: BaseException) -> str:
    """The innermost line of the traceback that is the user's."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_framework(frame.f_globals.get("__name__")):
            line = traceback.FrameSummary(frame.f_code.co_filename, number, frame.f_code.co_name)
            return f"Line {number} of {line.filename}" + (f", `{line.line}`," if line.line else "")
    return "The loss"


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        raise InputTypeError(
            f"{_place(error)} uses an array that was kept from an earlier evaluation of the loss. Compute it "
            "afresh at each call, and keep nothing that depends on the parameters."
        ) from error
    except TRACER_ERRORS as error:
        raise InputTypeError(
            f"{_place(error)} needs a plain number or a NumPy array where the loss has a traced one, whose "
            "derivative would be lost. Use jax.numpy or autoray.do in place of NumPy, math and float(). For "
            "a value that needs no derivative, apply jax.lax.stop_gradient first. A function under jax.jit, "
            "jax.vmap or a custom derivative cannot branch on values: use jax.numpy.where there."
        ) from error
