"""CPython's own tests of the executor contract, run against `pool()` where the interpreter ships them."""

import importlib
import unittest

import pytest

import safeexec

# Their mixins, by the module that holds each. The rest of the suite tests the standard pools' insides.
MIXINS = {"executor": "ExecutorTest", "test_wait": "WaitTests", "test_as_completed": "AsCompletedTests"}
CONSTRUCTOR_TEST = "test_max_workers_negative"  # wants the standard pools' own wording


def cpython_tests():
    try:
        suite = importlib.import_module("test.test_concurrent_futures")
        is_package = hasattr(suite, "__path__")  # Early releases of 3.11 have it all in one file.
        modules = {
            name: importlib.import_module(f"{suite.__name__}.{name}") if is_package else suite
            for name in ("util", *MIXINS)
        }
    except (ImportError, unittest.SkipTest) as error:
        return [pytest.param(None, marks=pytest.mark.skip(f"this Python does not ship them: {error}"))]

    class OnPool(modules["util"].BaseTestCase):
        worker_count = 5

        def setUp(self):
            self.executor = safeexec.pool(self.worker_count)
            list(self.executor.map(abs, range(self.worker_count)))

        def tearDown(self):
            self.executor.shutdown(cancel_futures=True)

    tests = []
    for module, mixin in MIXINS.items():
        case = type(mixin, (getattr(modules[module], mixin), OnPool), {})
        names = [n for n in unittest.defaultTestLoader.getTestCaseNames(case) if n != CONSTRUCTOR_TEST]
        tests += [pytest.param(case(name), id=f"{mixin}.{name}") for name in names]
    return tests


@pytest.mark.parametrize("case", cpython_tests())
def test_cpython(case):
    result = case.run()
    if result.skipped:
        pytest.skip(result.skipped[0][1])
    assert result.failures + result.errors == []
