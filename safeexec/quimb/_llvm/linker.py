"""Turns kernels into addresses that can be called. Each is compiled once, then kept in memory and on disk.

A kernel is named by the function that writes it and that function's further arguments, its variant. Variants
differ in dtype and tile size but not by problem, so there are only so many.
"""

import ctypes
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import numba.extending
from llvmlite import binding as llvm

from safeexec._system.disk_cache import DiskCache
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._telemetry.progress import Progress
from safeexec.quimb._llvm import language

#: `(write, *variant)`, where `write(kernel, *variant)` emits the code.
KernelName = tuple[Any, ...]


@functools.cache
def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def vector_bytes() -> int:
    """The width that kernels should work in. LLVM splits it where registers are narrower."""
    return 64 if "+avx512f" in _processor()[1] else 32


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=2, jit=True)


@functools.cache
def _source_digest(folder: str) -> str:
    """Of all the code that a kernel may be written with: its own folder's, and this one's."""
    folders = folder, os.path.dirname(__file__)
    files = [Path(one, name) for one in folders for name in sorted(os.listdir(one)) if name.endswith(".py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _key(name: KernelName) -> str:
    write, *variant = name
    source = _source_digest(os.path.dirname(inspect.getfile(write)))
    identity = write.__name__, variant, source, llvmlite.__version__, _processor()
    return "kernel_" + hashlib.sha256(repr(identity).encode()).hexdigest()


def _imported_address(name: str) -> int | None:
    """`name` is "c.sinf", "blas.dgemm" or "lapack.dgesdd"."""
    library, _, function = name.partition(".")
    if library == "c":
        return ctypes.cast(getattr(ctypes.CDLL(None), function), ctypes.c_void_p).value
    return int(numba.extending.get_cython_function_address(f"scipy.linalg.cython_{library}", function))


class _Linker(PerProcess):
    """The kernels of this process. Their machine code stays for its lifetime."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[KernelName, int] = {}
        #: What each kernel would have on disk: a line of imported names, then its object file.
        self.entries: dict[KernelName, bytes] = {}

    def renew(self) -> None:
        self.lock = Lock()

    @functools.cached_property
    def _machine(self) -> Any:
        return _target_machine()

    @functools.cached_property
    def _loader(self) -> Any:
        return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())

    def compile(self, name: KernelName) -> bytes:
        write, *variant = name
        kernel = language.Kernel(_key(name))
        write(kernel, *variant)
        module = llvm.parse_assembly(kernel.finish(), llvm.create_context())
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        # The kernels spell out their vectors and tiles, so they need little of LLVM but registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options()))
        imports = [symbol for symbol in kernel.module.globals if symbol.startswith(language.IMPORTED)]
        return " ".join(imports).encode() + b"\n" + bytes(self._machine.emit_object(module))

    def load(self, name: KernelName, entry: bytes) -> None:
        imports, _, code = entry.partition(b"\n")
        for symbol in imports.decode().split():
            llvm.add_symbol(symbol, _imported_address(symbol.removeprefix(language.IMPORTED)))
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._loader.finalize_object()
        self.entries[name] = entry
        self.addresses[name] = self._loader.get_function_address(_key(name))


_linker = _Linker()


def kernel_addresses(
    names: Sequence[KernelName], cache: DiskCache | None, *, progress: bool = False
) -> list[int]:
    with _linker.lock:
        unsaved = []
        for name in dict.fromkeys(names):
            if name in _linker.addresses:
                unsaved += [name] if cache and not cache.holds(_key(name)) else []
            elif cache and (entry := cache.read(_key(name))):
                _linker.load(name, entry)
            else:
                unsaved.append(name)
        missing = [name for name in unsaved if name not in _linker.addresses]
        with Progress("Compiling kernels", len(missing), enabled=progress and bool(missing)) as bar:
            for name in missing:
                _linker.load(name, _linker.compile(name))
                bar.advance()
        if cache:
            for name in unsaved:
                cache.write(_key(name), _linker.entries[name])
        return [_linker.addresses[name] for name in names]


def kernel_function(
    write: Callable[..., None], *variant: Hashable, cache: DiskCache | None, progress: bool = False
) -> Callable[[int], None]:
    """The kernel as a function of the address of its arguments. It releases the GIL."""
    (address,) = kernel_addresses([(write, *variant)], cache, progress=progress)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
