"""Expressions to LLVM instructions, through Numba's code generator.

No source text is generated. The same emitter writes vector code for the CPU and scalar code for any Numba target.
"""

from collections.abc import Callable, Mapping
from typing import Any

from llvmlite import ir

from pkfilter.kernels.maths import EXPANSIONS
from pkfilter.model.expression import Expr, largest_parts, loop_parts, rewrite, walk

Program = Mapping[int, Expr]  # lane row → its new value, in terms of "row" and "input" leaves

DOUBLE, INTEGER = ir.DoubleType(), ir.IntType(64)
SIGNATURE = ir.FunctionType(ir.VoidType(), [DOUBLE.as_pointer(), INTEGER, INTEGER, DOUBLE.as_pointer()])
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_TWO_TO_52 = 0x4330000000000000  # the bits of 2^52, to which a small whole number adds in the lowest bits


def expand(roots: list[Expr]) -> list[Expr]:
    """`roots` with the elementary functions spelled out."""
    return rewrite(roots, lambda expr: EXPANSIONS[expr.op](*expr.args) if expr.op in EXPANSIONS else expr)


class Emitter:
    """Emits expanded expressions on `width` lanes at a time. `load` gives the value of a leaf."""

    def __init__(self, builder: Any, width: int, load: Callable[[Expr], Any]) -> None:
        self.builder, self.width, self.load = builder, width, load
        self.real, self.bits = (ir.VectorType(t, width) if width > 1 else t for t in (DOUBLE, INTEGER))
        self.values: dict[Expr, Any] = {}

    def number(self, root: Expr) -> Any:
        value = self.emit(root)
        if value.type == self.real:
            return value
        return self.builder.select(value, self.real(1.0), self.real(0.0))

    def truth(self, root: Expr) -> Any:
        value = self.emit(root)
        if value.type != self.real:
            return value
        return self.builder.fcmp_unordered("!=", value, self.real(0.0))

    def emit(self, root: Expr) -> Any:
        if root not in self.values:
            for expr in walk([root], lambda e: e in self.values or e.op == "loop"):
                if expr not in self.values:
                    self.values[expr] = self._operation(expr)
        return self.values[root]

    def _operation(self, expr: Expr) -> Any:
        op, builder = expr.op, self.builder
        if op == "constant":
            return self.real(expr.value)
        if not expr.args:
            return self.load(expr)
        if op == "loop":
            return self._loop(expr)
        if op == "result":
            return self.values[expr.args[0]][expr.value[0]]
        if op in ("and", "or"):
            return getattr(builder, op + "_")(*map(self.truth, expr.args))
        if op == "where":
            return builder.select(self.truth(expr.args[0]), *map(self.number, expr.args[1:]))
        args = [self.number(arg) for arg in expr.args]
        if op == "neg":  # NVIDIA's compiler does not know fneg, into which LLVM turns this
            return builder.fsub(self.real(-0.0), args[0], flags=("contract",))
        if op in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[op])(*args, flags=("contract",))
        if op in _COMPARISONS:
            return (builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered)(_COMPARISONS[op], *args)
        if op in ("min", "max"):
            return builder.select(builder.fcmp_ordered("<" if op == "min" else ">", *args[::-1]), *args[::-1])
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{f'v{self.width}' * (self.width > 1)}f64"
            name = f"__nv_{_INTRINSICS[op]}" if builder.module.triple.startswith("nvptx") else name
            known = builder.module.globals.get(name)
            return builder.call(
                known or ir.Function(builder.module, ir.FunctionType(self.real, [self.real]), name), args
            )
        return self._on_bits(op, args[0])

    def _on_bits(self, op: str, x: Any) -> Any:
        builder, whole = self.builder, self.bits
        bias = self.real(2.0**52 + 1023)
        if op == "power_of_two":
            return builder.bitcast(builder.shl(builder.bitcast(builder.fadd(x, bias), self.bits), whole(52)), self.real)
        bits = builder.bitcast(x, self.bits)
        if op == "mantissa":
            return builder.bitcast(builder.or_(builder.and_(bits, whole(2**52 - 1)), whole(1023 << 52)), self.real)
        biased = builder.or_(builder.lshr(bits, whole(52)), whole(_TWO_TO_52))
        return builder.fsub(builder.bitcast(biased, self.real), bias)

    def _loop(self, whole: Expr) -> list[Any]:
        """Runs while any lane is active. The others keep their values, so no lane depends on its neighbours."""
        carried, initial, updates, condition = loop_parts(whole)
        builder = self.builder

        def is_known(expr: Expr) -> bool:
            return all(leaf in self.values for leaf in expr.leaves if leaf.op == "carried")

        for part in largest_parts([*updates, condition], is_known):
            self.emit(part)
        starts, outside, before = [self.number(x) for x in initial], self.values, builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = [builder.phi(self.real) for _ in carried]
        self.values = outside | dict(zip(carried, current, strict=True))
        active = self.truth(condition)
        mask = builder.bitcast(active, ir.IntType(self.width))
        builder.cbranch(builder.icmp_unsigned("!=", mask, mask.type(0)), body, after)
        builder.position_at_end(body)
        new = [builder.select(active, self.number(x), old) for x, old in zip(updates, current, strict=True)]
        for phi, start, value in zip(current, starts, new, strict=True):
            phi.add_incoming(start, before)
            phi.add_incoming(value, builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        self.values = outside
        return current


def emit_program(builder: Any, program: Program, width: int, count: Any, row: Any, scalar: Any) -> None:
    """A loop over `count` lanes, a multiple of `width`.

    `row(index, lane)` and `scalar(index)` give the addresses of a lane's value and of an input that all lanes share.
    """
    roots = expand(list(program.values()))

    def address(index: int) -> Any:
        return builder.bitcast(row(index, lane), emitter.real.as_pointer())

    def load(leaf: Expr) -> Any:
        if leaf.op == "row":
            return builder.load(address(leaf.name), align=8)
        value = builder.load(scalar(leaf.name))
        if width == 1:
            return value
        first = builder.insert_element(emitter.real(ir.Undefined), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), width)(None))

    emitter = Emitter(builder, width, load)
    for part in largest_parts(roots, lambda expr: not expr.uses("row", "carried")):
        emitter.emit(part)
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    lane = builder.phi(INTEGER)
    for index, value in zip(program, [emitter.number(root) for root in roots], strict=True):
        builder.store(value, address(index), align=8)
    following = builder.add(lane, INTEGER(width))
    lane.add_incoming(INTEGER(0), before)
    lane.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    builder.position_at_end(after)


def vector_module(programs: Mapping[str, Program], width: int) -> str:
    """One function `name(lanes, stride, count, inputs)` for each program."""
    module = ir.Module()

    def define(name: str, program: Program) -> None:
        function = ir.Function(module, SIGNATURE, name)
        function.attributes.alignstack = 64  # or spilled vectors straddle cache lines
        lanes, stride, count, inputs = function.args
        builder = ir.IRBuilder(function.append_basic_block())

        def row(index: int, lane: Any) -> Any:
            return builder.gep(lanes, [builder.add(builder.mul(stride, INTEGER(index)), lane)])

        emit_program(builder, program, width, count, row, lambda index: builder.gep(inputs, [INTEGER(index)]))
        builder.ret_void()

    for name, program in programs.items():
        define(name, program)
    return str(module)
