"""Annotations arrive, however they were written."""

import sys

import pytest
from checks import run_script


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_deferred_annotations_with_names_that_only_a_type_checker_knows(tmp_path):
    script = """
        import abc, dataclasses, functools, threading, typing
        from annotationlib import Format, get_annotations
        import equinox as eqx, jax, safeexec
        if typing.TYPE_CHECKING:
            from nowhere import Missing
        LOCK = threading.Lock()

        class Logged:
            def __init__(self, function):
                functools.update_wrapper(self, function)

        @dataclasses.dataclass
        class Settings(abc.ABC):
            rate: float
            extra: list[Missing] | None = None

            @Logged
            def method(self, x: Missing, y: int): ...

        class Row(typing.NamedTuple):
            left: Missing

        class Net(eqx.Module):
            weight: jax.Array
            power: int = eqx.field(static=True)

        def power(x: Missing, n) -> jax.no_such_name:
            return x**n

        @jax.jit
        def apply(net: Net, x: int) -> jax.Array:
            return net.weight * power(x, net.power)

        def describe(settings: Settings, row: Missing):
            owners = Settings, Settings.method, Row, Net, describe
            names = [list(get_annotations(owner, format=Format.STRING)) for owner in owners]
            return names, dataclasses.replace(settings, rate=2), row._replace(left=3)

        with safeexec.pool(1) as ex:
            print(ex.submit(apply, Net(jax.numpy.float32(2), 3), 2).result())
            print(ex.submit(describe, Settings(1), Row(1)).result() == describe(Settings(1), Row(1)))
        everything = apply, describe
        copy = safeexec.loads(safeexec.dumps(everything))
        print(safeexec.fingerprint(copy) == safeexec.fingerprint(everything))
    """
    assert run_script(script, tmp_path).split() == ["16.0", "True", "True"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement is from Python 3.12")
def test_type_statements_and_type_parameters(tmp_path):
    script = """
        import safeexec

        type Tree[T] = list[Tree[T]] | T

        def first[T](tree: Tree[T]) -> T:
            return str(first.__annotations__["tree"].__origin__.__value__), str(first.__type_params__)

        with safeexec.pool(1) as ex:
            print(ex.submit(first, []).result() == first([]))
    """
    assert run_script(script, tmp_path).split() == ["True"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters are from Python 3.12")
def test_every_kind_of_type_parameter(tmp_path):
    default = "= int" if sys.version_info >= (3, 13) else ""
    script = f"""
        from collections.abc import Callable
        import jax, safeexec

        type Hook[**P, *Ts] = Callable[P, tuple[*Ts]]

        class Node[T: Node, U: (int, str) {default}]:
            def add[V: Undefined](self, x: V) -> V:
                return x + 1

        def traced[**P, R](f: Callable[P, R]) -> Callable[P, R]:
            def call(*args: P.args, **kwargs: P.kwargs) -> R:
                return f(*args, **kwargs)
            return call

        @traced
        def describe[*Ts](*args: *Ts):
            t, u = Node.__type_params__
            return (
                t.__bound__ is Node, u.__constraints__, str(getattr(u, "__default__", "")),
                str(Node[Node, int]), str(Hook.__type_params__), str(traced.__annotations__),
                int(jax.jit(Node().add)(1)),
            )

        with safeexec.pool(1) as ex:
            print(ex.submit(describe).result(), describe(), sep="\\n")
            print(ex.submit(jax.jit(traced(Node().add)), 1).result())
    """
    remote, local, added = run_script(script, tmp_path).splitlines()
    assert (remote, added) == (local, "2")


def test_a_scripts_parameter_specification(tmp_path):
    script = """
        import typing, safeexec

        P, Ts = typing.ParamSpec("P"), typing.TypeVarTuple("Ts")

        def call(f: typing.Callable[P, tuple[*Ts]], *args: P.args):
            return str(call.__annotations__)

        with safeexec.pool(1) as ex:
            print(ex.submit(call, abs).result() == call(abs))
    """
    assert run_script(script, tmp_path).split() == ["True"]
