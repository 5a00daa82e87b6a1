"""`register_state`, and the libraries whose settings travel on it."""

import pytest
from checks import run_script

import safeexec


def test_a_hook_of_the_users(tmp_path):
    script = """
        import contextlib, threading, safeexec
        from concurrent.futures import ThreadPoolExecutor
        from pytest import MonkeyPatch
        import string

        chosen = {"level": 1}

        @contextlib.contextmanager
        def apply(value):
            with MonkeyPatch.context() as patch:
                patch.setattr(string, "chosen", value, raising=False)
                yield

        def task(_):
            string.chosen["level"] += 10
            return string.chosen["level"]

        safeexec.register_state(lambda: dict(chosen), apply)
        with safeexec.pool(1) as ex, safeexec.wrap(ThreadPoolExecutor(1)) as threads:
            futures = [each.submit(task, 0) for chosen["level"] in (1, 2) for each in (ex, threads)]
            print(*(future.result() for future in futures), *set(ex.map(task, range(50))))
            chosen["level"] = threading.Lock()
            print(type(ex.submit(task, 0).exception()).__name__)
    """
    assert run_script(script, tmp_path).split() == ["11", "11", "12", "12", "12", "SendError"]


def test_a_hook_needs_two_functions():
    with pytest.raises(safeexec.InputTypeError, match="two functions"):
        safeexec.register_state(dict, None)


def test_the_settings_of_libraries(tmp_path):
    (tmp_path / "train.py").write_text(
        "from absl import flags\nRATE = flags.DEFINE_float('rate', 0.1, '')\ndef rate(): return RATE.value"
    )
    script = """
        import sys, safeexec, flax.linen, jaxtyping, numpyro, sklearn, train
        from absl import flags
        from numpyro.distributions import biject_to, constraints, transforms

        FLAGS, NAMES = flags.FLAGS, flags.DEFINE_list("names", [], "")

        class Rate(constraints.Constraint):
            def tree_flatten(self): return (), ((), {})

        def read():
            import numpyro
            try:
                is_checked = not numpyro.distributions.Normal(0.0, -1.0)
            except ValueError:
                is_checked = True
            return [
                is_checked, type(numpyro.distributions.biject_to(Rate())),
                sklearn.get_config()["assume_finite"], flax.config.flax_filter_frames,
                flax.linen.get_logical_axis_rules(),
                jaxtyping.config.jaxtyping_disable, train.rate(), FLAGS.rate, NAMES.value,
            ]

        with safeexec.pool(1) as ex:
            FLAGS(["train"])
            print(ex.submit(lambda: [*{"flax", "sklearn", "numpyro", "absl"} & set(sys.modules)]).result())
            for on in (True, False, True):
                FLAGS(["train", f"--rate={int(on)}", f"--names=a,{on}"])
                numpyro.enable_validation(not on)
                kind = transforms.ExpTransform if on else transforms.AbsTransform
                biject_to.register(Rate, lambda _: kind())
                sklearn.set_config(assume_finite=on)
                flax.config.update("flax_filter_frames", not on)
                jaxtyping.config.update("jaxtyping_disable", on)
                with flax.linen.logical_axis_rules([("batch", str(on))]):
                    assert ex.submit(read).result() == read(), (ex.submit(read).result(), read())
    """
    assert run_script(script, tmp_path, flags=["-W", "error::UserWarning"]).strip() == "[]"


def test_a_task_does_not_change_the_next_ones_flags(tmp_path):
    script = """
        import safeexec
        from absl import flags
        known = flags.FLAGS
        flags.DEFINE_float("rate", 0.1, ""), flags.DEFINE_list("layers", ["a"], "")

        def task(rate):
            if rate:
                known.rate = rate
                known.layers.append("b")
            return known.rate, len(known.layers), known["rate"].present, known["rate"].default

        known(["train"])
        with safeexec.pool(1) as ex:
            assert list(ex.map(task, [2, None] * 20)) == [(2, 2, 0, 0.1), task(None)] * 20
    """
    run_script(script, tmp_path)
