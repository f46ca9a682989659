"""Scalar arithmetic inside a user's kernel, whose compiler options are not the package's to choose.

With `fastmath`, NVVM flushes subnormals and approximates quotients in the whole kernel, even in
device functions that did not ask for it. It leaves inline PTX alone, so every float instruction is
written as that. This module does not load numba-cuda.
"""

from typing import Any

from llvmlite import ir

from nbquant._lanes import Emitter
from nbquant._lanes.intrinsics import I32

#: The name of each type in PTX, and the constraint of its registers.
_TYPES = {"float": ("f32", "f"), "double": ("f64", "d"), "i32": ("u32", "r"), "i64": ("u64", "l")}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_TO_WHOLE = {"rint": "rni", "floor": "rmi", "ceil": "rpi", "trunc": "rzi"}


class _PtxBuilder:
    """llvmlite's builder, but for the methods whose instructions NVVM's options would change."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def ptx(self, opcode: str, result: Any, *operands: Any) -> Any:
        """In `opcode`, `{0}` stands for the result's type and `{1}` for the first operand's."""
        kinds = [operand.type for operand in operands]
        names, constraints = zip(*(_TYPES[str(kind)] for kind in (result, *kinds)), strict=True)
        registers = ", ".join(f"${number}" for number in range(len(names)))
        text = f"{opcode.format(*names)} {registers};"
        code = ir.InlineAsm(ir.FunctionType(result, kinds), text, "=" + ",".join(constraints))
        return self._builder.call(code, operands, attrs=("readnone", "nounwind"))

    def fadd(self, left: Any, right: Any) -> Any:
        return self.ptx("add.rn.{0}", left.type, left, right)

    def fsub(self, left: Any, right: Any) -> Any:
        return self.ptx("sub.rn.{0}", left.type, left, right)

    def fmul(self, left: Any, right: Any) -> Any:
        return self.ptx("mul.rn.{0}", left.type, left, right)

    def fdiv(self, left: Any, right: Any) -> Any:
        return self.ptx("div.rn.{0}", left.type, left, right)

    def fpext(self, value: Any, result: Any) -> Any:
        return self.ptx("cvt.{0}.{1}", result, value)

    def fptrunc(self, value: Any, result: Any) -> Any:
        return self.ptx("cvt.rn.{0}.{1}", result, value)

    def fptosi(self, value: Any, result: Any) -> Any:
        return self.ptx(f"cvt.rzi.s{result.width}.{{1}}", result, value)

    def fptoui(self, value: Any, result: Any) -> Any:
        return self.ptx("cvt.rzi.{0}.{1}", result, value)

    def fcmp_ordered(self, symbol: str, left: Any, right: Any) -> Any:
        return self._compare(_COMPARISONS[symbol], left, right)

    def fcmp_unordered(self, symbol: str, left: Any, right: Any) -> Any:
        return self._compare(_COMPARISONS[symbol] + "u", left, right)

    def _compare(self, name: str, left: Any, right: Any) -> Any:
        # NVVM documents no constraint for a predicate register.
        holds = self.ptx(f"set.{name}.{{0}}.{{1}}", I32, left, right)
        return self._builder.icmp_unsigned("!=", holds, I32(0))

    def bitcast(self, value: Any, result: Any) -> Any:
        # LLVM may turn a mask of the sign bit into an `abs`, which flushes too.
        if value.type == ir.FloatType() and result == I32:
            return self.ptx("mov.b32", result, value)
        return self._builder.bitcast(value, result)


class ExactGpuEmitter(Emitter):
    """Gives IEEE 754's results under any options. It takes no vectors."""

    def __init__(self, builder: Any, context: Any = None) -> None:
        super().__init__(_PtxBuilder(builder), context)

    def math(self, name: str, *operands: Any) -> Any:
        if name in _TO_WHOLE:
            opcode = f"cvt.{_TO_WHOLE[name]}.{{0}}.{{1}}"
        else:
            opcode = {"fabs": "abs.{0}", "fma": "fma.rn.{0}"}[name]
        return self.builder.ptx(opcode, operands[0].type, *operands)
