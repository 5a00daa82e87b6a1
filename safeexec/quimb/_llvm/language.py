"""A thin layer over LLVM's IR builder, in which kernels read like Python and may use vector instructions.

llvmlite is numba's back end. Used directly it compiles a kernel in milliseconds rather than seconds, and
does not spend half a second starting in each process.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

WORD = ir.IntType(64)
BYTE = ir.IntType(8)
_FLAG = ir.IntType(1)
ADDRESS = ir.PointerType()
#: Functions of other libraries are declared under this prefix, and `linker` finds them.
IMPORTED = "safeexec.imported."


def scalar_type(dtype: np.dtype[Any]) -> Any:
    """The LLVM type of an element, or of each half of a complex one."""
    if dtype.kind not in "fc":
        return ir.IntType(8 * dtype.itemsize)
    return ir.FloatType() if dtype.char in "fF" else ir.DoubleType()


def vector_type(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _lane_numbers(numbers: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(ir.IntType(32), len(numbers)), list(numbers))


class Expression:
    """An integer or a float, or a vector of them. Operators emit instructions, and take numbers too."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw, self.type = builder, raw, raw.type
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element = getattr(raw.type, "element", raw.type)
        self.is_float = not isinstance(self.element, ir.IntType)

    def like(self, other: "Expression | float") -> "Expression":
        if isinstance(other, Expression):
            return other
        return self.emitted(ir.Constant(self.type, other if self.lanes == 1 else [other] * self.lanes))

    def emitted(self, raw: Any) -> "Expression":
        return Expression(self.builder, raw)

    def _arithmetic(self, name: str, other: "Expression | float") -> "Expression":
        emit = getattr(self.builder, f"f{name}" if self.is_float else name)
        return self.emitted(emit(self.raw, self.like(other).raw))

    def __add__(self, other: "Expression | float") -> "Expression":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Expression | float") -> "Expression":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Expression | float") -> "Expression":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return self._arithmetic("div", other)

    def __and__(self, other: "Expression | int") -> "Expression":
        return self._arithmetic("and_", other)

    def __or__(self, other: "Expression | int") -> "Expression":
        return self._arithmetic("or_", other)

    def __xor__(self, other: "Expression | int") -> "Expression":
        return self._arithmetic("xor", other)

    def __lshift__(self, other: "Expression | int") -> "Expression":
        return self._arithmetic("shl", other)

    def __rshift__(self, other: "Expression | int") -> "Expression":
        return self._arithmetic("ashr", other)

    def __neg__(self) -> "Expression":
        return self.emitted(self.builder.fneg(self.raw))

    def compare(self, relation: str, other: "Expression | float") -> "Expression":
        """As in Python, only "!=" holds for a NaN."""
        emit = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        emit = emit if self.is_float else self.builder.icmp_signed
        return self.emitted(emit(relation, self.raw, self.like(other).raw))

    def choose(self, if_true: "Expression", if_false: "Expression | float") -> "Expression":
        return self.emitted(self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def at_most(self, bound: "Expression") -> "Expression":
        return self.compare("<", bound).choose(self, bound)

    def cast(self, instruction: str, element: Any) -> "Expression":
        return self.emitted(getattr(self.builder, instruction)(self.raw, vector_type(element, self.lanes)))

    def intrinsic(self, name: str, *others: "Expression") -> "Expression":
        """One of LLVM's own functions, such as "sqrt" or "fmuladd"."""
        suffix = ("" if self.lanes == 1 else f"v{self.lanes}") + self.element.intrinsic_name
        return self._call(f"llvm.{name}.{suffix}", others)

    def trailing_zeros(self) -> "Expression":
        """Of a word that is not zero."""
        function = declare(self.builder, "llvm.cttz.i64", WORD, [WORD, _FLAG])
        return self.emitted(self.builder.call(function, [self.raw, _FLAG(1)]))

    def libm(self, name: str, *others: "Expression") -> "Expression":
        """A function of C's maths library, for scalars."""
        return self._call(f"{IMPORTED}c.{name}{'f' * isinstance(self.element, ir.FloatType)}", others)

    def _call(self, name: str, others: Sequence["Expression"]) -> "Expression":
        arguments = [value.raw for value in (self, *others)]
        function = declare(self.builder, name, self.type, [self.type] * len(arguments))
        return self.emitted(self.builder.call(function, arguments))

    def shuffle(self, lanes: Sequence[int], other: "Expression | None" = None) -> "Expression":
        """The given lanes of this vector followed by `other`."""
        if len(lanes) == 1:
            return self.emitted(self.builder.extract_element(self.raw, WORD(lanes[0])))
        first, second = self._as_vector(), (other or self)._as_vector()
        return self.emitted(self.builder.shuffle_vector(first, second, _lane_numbers(lanes)))

    def repeated(self, lanes: int) -> "Expression":
        return self if lanes == 1 else self.shuffle([0] * lanes)

    def _as_vector(self) -> Any:
        if self.lanes > 1:
            return self.raw
        return self.builder.insert_element(ir.Constant(ir.VectorType(self.type, 1), None), self.raw, WORD(0))


def joined(parts: Sequence[Expression]) -> Expression:
    """One vector from a power of two of equally long ones."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def declare(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    known = builder.module.globals.get(name)
    return known or ir.Function(builder.module, ir.FunctionType(result, arguments), name)


class Pointer:
    """An address. `+` moves it by bytes, and `[i]` reads the i-th 64-bit integer from it."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    def _moved(self, count: Expression | int, unit: Any) -> "Pointer":
        raw = count.raw if isinstance(count, Expression) else WORD(count)
        return Pointer(self.builder, self.builder.gep(self.raw, [raw], source_etype=unit))

    def __add__(self, offset: Expression | int) -> "Pointer":
        return self._moved(offset, BYTE)

    def after_words(self, count: Expression | int) -> "Pointer":
        return self._moved(count, WORD)

    def __getitem__(self, index: Expression | int) -> Expression:
        return self.after_words(index).load(WORD)

    def pointer(self, index: Expression | int) -> "Pointer":
        """The address that is the i-th word."""
        return Pointer(self.builder, self.builder.load(self.after_words(index).raw, typ=ADDRESS))

    def load(self, element: Any, lanes: int = 1) -> Expression:
        return Expression(self.builder, self.builder.load(self.raw, typ=vector_type(element, lanes), align=1))

    def store(self, value: Expression) -> None:
        self.builder.store(value.raw, self.raw, align=1)

    def prefetch(self, *, to_write: bool) -> None:
        """Start to bring its cache line in. `to_write` also takes it from any other core that has it."""
        option = ir.IntType(32)
        function = declare(self.builder, "llvm.prefetch.p0", ir.VoidType(), [ADDRESS, option, option, option])
        self.builder.call(function, [self.raw, option(int(to_write)), option(2), option(1)])

    def take_ticket(self) -> Expression:
        """Add one to the word here, atomically, and return what it was."""
        return Expression(self.builder, self.builder.atomic_rmw("add", self.raw, WORD(1), "monotonic"))


class Register:
    """A value that changes in a loop. It ends up in a register."""

    def __init__(self, kernel: "Kernel", initial: Expression) -> None:
        self._place, self._initial = kernel.allocate(initial.type), initial
        self.set(initial)

    def get(self) -> Expression:
        return self._place.load(self._initial.element, self._initial.lanes)

    def set(self, value: Expression) -> None:
        self._place.store(value)


class Kernel:
    """A function `void(int64 *arguments)` while it is being written."""

    SIGNATURE = ir.FunctionType(ir.VoidType(), [ADDRESS])

    def __init__(self, name: str) -> None:
        self.module = ir.Module(name, ir.Context())
        self._function = ir.Function(self.module, self.SIGNATURE, name)
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self._body = self._function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self.arguments = Pointer(self.builder, self._function.args[0])

    def finish(self) -> str:
        self._entry.branch(self._body)
        self.builder.ret_void()
        return str(self.module)

    def constant(self, element: Any, *lanes: float) -> Expression:
        kind = vector_type(element, len(lanes))
        return Expression(self.builder, ir.Constant(kind, list(lanes) if len(lanes) > 1 else lanes[0]))

    def allocate(self, kind: Any, count: int = 1) -> Pointer:
        """Memory on the stack."""
        place = self._entry.alloca(kind, count if count > 1 else None)
        place.type = ADDRESS  # llvmlite still gives it a typed pointer, which would admit only `kind`
        return Pointer(self.builder, place)

    def loop(
        self, stop: Expression, *, start: Expression | int = 0, step: Expression | int = 1
    ) -> Iterator[Expression]:
        """Use in a `for` statement, whose body is emitted once."""
        first = stop.like(start)
        with self.when(first.compare("<", stop)):
            before, body = self.builder.block, self.builder.append_basic_block()
            self.builder.branch(body)
            self.builder.position_at_end(body)
            index = Expression(self.builder, self.builder.phi(WORD))
            yield index
            following, after = index + step, self.builder.append_basic_block()
            index.raw.add_incoming(first.raw, before)
            index.raw.add_incoming(following.raw, self.builder.block)
            self.builder.cbranch(following.compare("<", stop).raw, body, after)
            self.builder.position_at_end(after)

    @contextlib.contextmanager
    def when(self, condition: Expression) -> Iterator[None]:
        inside, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(condition.raw, inside, after)
        self.builder.position_at_end(inside)
        yield
        self.builder.branch(after)
        self.builder.position_at_end(after)

    def branches(self, condition: Expression) -> Iterator[bool]:
        """Use in a `for` statement, whose body is emitted for a true condition and then for a false one."""
        if_true, if_false, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.cbranch(condition.raw, if_true, if_false)
        for holds, block in ((True, if_true), (False, if_false)):
            self.builder.position_at_end(block)
            yield holds
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def tickets(self, counter: Pointer, stop: Expression) -> Iterator[Expression]:
        """A loop over the numbers below `stop`, of which threads that share `counter` each take the next."""
        head = self.builder.append_basic_block()
        self.builder.branch(head)
        self.builder.position_at_end(head)
        ticket, body, after = counter.take_ticket(), *(self.builder.append_basic_block() for _ in range(2))
        self.builder.cbranch(ticket.compare("<", stop).raw, body, after)
        self.builder.position_at_end(body)
        yield ticket
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def call(self, name: str, arguments: Sequence[Pointer]) -> None:
        function = declare(self.builder, name, ir.VoidType(), [ADDRESS] * len(arguments))
        self.builder.call(function, [argument.raw for argument in arguments])
