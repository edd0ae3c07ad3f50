"""LLVM implementations of `primitives`. This module is imported only when something must be compiled."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from twinrig.loop.jit.primitives import LibcFunction, Primitive

I8, I32, I64, F32, F64 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
BYTES = I8.as_pointer()
RETURNED_NONE = -2  # numba's status for a function that ended without a value


def _record_at(typing: Any, address: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return dtype.dtype(types.int64, dtype), emit


def _address_of(typing: Any, record: Any) -> Any:
    return types.int64(record), lambda context, builder, signature, arguments: builder.ptrtoint(arguments[0], I64)


def _stack_record(typing: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = ir.ArrayType(I64, max(1, -(-dtype.dtype.size // 8)))
        slot = cgutils.alloca_once(builder, words, zfill=True)
        return builder.bitcast(slot, context.get_value_type(signature.return_type))

    return dtype.dtype(dtype), emit


def _pointer_to(element: Any) -> Callable[..., Any]:
    def pointer_at(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return pointer_at


def _copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to_pointer, from_pointer = (builder.inttoptr(address, BYTES) for address in arguments[:2])
        cgutils.raw_memmove(builder, to_pointer, from_pointer, arguments[2], 1)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), emit


class _Distinct(ir.MDValue):  # type: ignore[misc]
    """A `distinct` metadata node, which llvmlite has no API for."""

    def descr(self, text: list[str]) -> None:
        text.append("distinct ")
        super().descr(text)

    __hash__ = object.__hash__


def _lane_group(module: Any) -> Any:
    known = (node for node in module.metadata if isinstance(node, _Distinct) and not node.operands)
    return next(known, None) or _Distinct(module, [], str(len(module.metadata)))


def _next_lane(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        module = builder.module
        parallel_accesses = module.add_metadata(["llvm.loop.parallel_accesses", _lane_group(module)])
        loop = _Distinct(module, [], str(len(module.metadata)))
        loop.operands = (loop, parallel_accesses)

        def branch_back(target: Any) -> Any:  # the next branch that numba emits is the loop's back edge
            del builder.branch
            instruction = builder.branch(target)
            instruction.set_metadata("llvm.loop", loop)
            return instruction

        builder.branch = branch_back
        return context.get_dummy_value()

    return types.none(), emit


def _transfer(into_record: bool) -> Callable[..., Any]:
    # Unrolled, so that LLVM can keep the record in registers and drop the loads that a block never uses.
    def transfer(typing: Any, record: Any, table: Any, rows: Any, first: Any, lane: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            fields = builder.bitcast(arguments[0], F64.as_pointer())
            for index in range(record.size // 8):
                row = builder.load(builder.gep(arguments[2], [builder.add(arguments[3], I64(index))]))
                cell = builder.gep(arguments[1], [builder.add(row, arguments[4])])
                field = builder.gep(fields, [I64(index)])
                source, target = (cell, field) if into_record else (field, cell)
                value = builder.load(source)
                stored = builder.store(value, target)
                (value if into_record else stored).set_metadata("llvm.access.group", _lane_group(builder.module))
            return context.get_dummy_value()

        return types.none(record, table, rows, types.int64, types.int64), emit

    return transfer


def _call_entry(typing: Any, address: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        prototype = ir.FunctionType(I32, [I64.as_pointer(), BYTES.as_pointer(), I64, I64])
        result, exception = cgutils.alloca_once(builder, I64), cgutils.alloca_once(builder, BYTES)
        entry = builder.inttoptr(arguments[0], prototype.as_pointer())
        status = builder.call(entry, [result, exception, arguments[1], arguments[2]])
        return builder.sext(builder.select(builder.icmp_signed("==", status, I32(RETURNED_NONE)), I32(0), status), I64)

    return types.int64(types.int64, types.int64, types.int64), emit


def _call_c(typing: Any, *given: Any) -> Any:
    kinds = [types.float64 if isinstance(kind, types.Float) else types.int64 for kind in given]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[0])
        address, *passed = (context.cast(builder, *triple) for triple in zip(values, given, kinds, strict=True))
        prototype = ir.FunctionType(I32, [value.type for value in passed])
        return builder.sext(builder.call(builder.inttoptr(address, prototype.as_pointer()), passed), I64)

    return types.int64(types.StarArgTuple.from_types(given)), emit


def _fence(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("acq_rel")
        return context.get_dummy_value()

    return types.none(), emit


def _errno(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        prototype = ir.FunctionType(I32.as_pointer(), [])
        locate = cgutils.get_or_insert_function(builder.module, prototype, "__errno_location")
        return builder.sext(builder.load(builder.call(locate, [])), I64)

    return types.int64(), emit


def _conversion(signature: Any, convert: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def conversion(typing: Any, value: Any) -> Any:
        return signature, lambda context, builder, _, arguments: convert(builder, arguments[0])

    return conversion


def _libc_call(function: LibcFunction) -> Callable[..., Any]:
    def call(typing: Any, *given: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            words = [context.cast(builder, value, kind, types.int64) for value, kind in zip(values, given, strict=True)]
            prototype = ir.FunctionType(ir.IntType(function.result_bits), [I64] * len(words))
            result = builder.call(cgutils.get_or_insert_function(builder.module, prototype, function.name), words)
            return builder.sext(result, I64) if function.result_bits < 64 else result

        return types.int64(types.StarArgTuple.from_types(given)), emit

    return call


_FROM_BITS, _TO_BITS = types.float64(types.int64), types.int64(types.float64)
_BODIES: dict[str, Callable[..., Any]] = {
    "record_at": _record_at,
    "address_of": _address_of,
    "stack_record": _stack_record,
    "floats_at": _pointer_to(types.float64),
    "float32s_at": _pointer_to(types.float32),
    "integers_at": _pointer_to(types.int64),
    "copy_bytes": _copy_bytes,
    "gather": _transfer(into_record=True),
    "scatter": _transfer(into_record=False),
    "next_lane": _next_lane,
    "call_entry": _call_entry,
    "call_c": _call_c,
    "fence": _fence,
    "errno": _errno,
    "float32_from_bits": _conversion(_FROM_BITS, lambda b, bits: b.fpext(b.bitcast(b.trunc(bits, I32), F32), F64)),
    "float32_to_bits": _conversion(_TO_BITS, lambda b, value: b.zext(b.bitcast(b.fptrunc(value, F32), I32), I64)),
    "float64_from_bits": _conversion(_FROM_BITS, lambda b, bits: b.bitcast(bits, F64)),
    "float64_to_bits": _conversion(_TO_BITS, lambda b, value: b.bitcast(value, I64)),
}


@cache
def lower(primitive: Primitive) -> Any:
    return intrinsic(_libc_call(primitive) if isinstance(primitive, LibcFunction) else _BODIES[primitive.name])
