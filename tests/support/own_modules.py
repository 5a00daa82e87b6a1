"""Modules of a user's own, written into a folder and edited as a user would."""

import contextlib
import importlib
import itertools
import re
import shutil
import sys
import textwrap
import types
import warnings

import safeexec

_numbers = itertools.count()


@contextlib.contextmanager
def advice():
    """Gives the texts of safeexec's own warnings, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is safeexec.SafeExecWarning]


class Workspace:
    """Names get a suffix, since workers are shared between tests. In a text, `$model` is such a name."""

    def __init__(self, folder):
        self.folder, self._suffix = folder, f"_w{next(_numbers)}"

    def __enter__(self):
        sys.path.insert(0, str(self.folder))
        self._wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        return self

    def __exit__(self, *exception):
        sys.dont_write_bytecode = self._wrote_bytecode
        sys.path.remove(str(self.folder))
        for name in [name for name in sys.modules if name.partition(".")[0].endswith(self._suffix)]:
            del sys.modules[name]

    def name(self, name):
        first, dot, rest = name.partition(".")
        return first + self._suffix + dot + rest

    def write(self, name, text):
        path = self.folder.joinpath(*self.name(name).split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(re.sub(r"\$(\w+)", rf"\1{self._suffix}", textwrap.dedent(text)))
        importlib.invalidate_caches()

    def load(self, name, text=None):
        if text is not None:
            self.write(name, text)
        return importlib.import_module(self.name(name))

    def define(self, kind, text):
        """As a "module", which travels by name, or as a "script", which no worker can import."""
        name = f"{kind}{next(_numbers)}"
        if kind == "module":
            return self.load(name, text)
        script = types.ModuleType(self.name(name))
        sys.modules[script.__name__] = script  # `dataclasses` looks there.
        try:
            exec(textwrap.dedent(text), vars(script))
        finally:
            del sys.modules[script.__name__]
        return script

    def reload(self, name, text):
        self.write(name, text)
        return importlib.reload(sys.modules[self.name(name)])

    def remove_files(self):
        shutil.rmtree(self.folder)
