"""The intrinsics that every target has, and their signatures.

LLVM reports most malformed IR as an error, but aborts the process on a malformed intrinsic, and on
one that the target lacks. So each call is checked before LLVM sees it.
"""

from typing import Any

from llvmlite import ir

I1, I32, VOID = ir.IntType(1), ir.IntType(32), ir.VoidType()
BYTE_POINTER = ir.IntType(8).as_pointer()

_MATH_OPERANDS = {"rint": 1, "floor": 1, "ceil": 1, "trunc": 1, "fabs": 1, "fma": 3, "fmuladd": 3}


def portable_signature(name: str, subject: Any) -> Any:
    """The signature of the intrinsic `name` on values of type `subject`. None if there is none."""
    if name == "llvm.prefetch.p0":
        return ir.FunctionType(VOID, [BYTE_POINTER, I32, I32, I32])
    is_vector = isinstance(subject, ir.VectorType)
    if is_vector:
        pointer, mask = subject.as_pointer(), ir.VectorType(I1, subject.count)
        if name == f"llvm.masked.load.{mangled(subject)}.p0":
            return ir.FunctionType(subject, [pointer, I32, mask, subject])
        if name == f"llvm.masked.store.{mangled(subject)}.p0":
            return ir.FunctionType(VOID, [subject, pointer, I32, mask])
    if (subject.element if is_vector else subject) in (ir.FloatType(), ir.DoubleType()):
        operation = name.removeprefix("llvm.").removesuffix(f".{mangled(subject)}")
        if operation in _MATH_OPERANDS and name != f"llvm.{operation}":
            return ir.FunctionType(subject, [subject] * _MATH_OPERANDS[operation])
    return None


def mangled(llvm_type: Any) -> str:
    """The suffix that names one overload of an LLVM intrinsic."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return str(llvm_type.intrinsic_name)
