"""The compiler, which uses numba to turn a function and its helpers into one self-contained object file."""

import dis
import gc
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import EnumMeta, IntEnum
from types import CellType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.registry import cpu_target

from twinrig.loop.jit import cache_key
from twinrig.loop.jit.loader import CompileError, ObjectCode, target_cpu
from twinrig.loop.jit.lowering import lower
from twinrig.loop.jit.primitives import Primitive
from twinrig.loop.jit.structs import is_struct

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_VECTOR_STORE = re.compile(r"(?<=\n  )store (?=<\d+ x double>)")
_helpers: dict[tuple[str, bool], Any] = {}


@contextmanager
def prepared() -> Iterator[None]:
    """Prepare for compiling: load numba's tables, and keep the garbage collector from scanning them repeatedly."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        cpu_target.target_context.refresh()
        yield
    finally:
        gc.set_threshold(*thresholds)


def compile_entry(function: FunctionType, symbol: str, check_bounds: bool) -> ObjectCode:
    """Compile `function(int64, int64) -> int64`."""
    signature = (numba.int64, numba.int64)
    dispatcher = _jit(function, check_bounds, ())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dispatcher.compile(numba.int64(*signature))
    except (numba.core.errors.NumbaError, KeyError, RuntimeError, NotImplementedError) as error:
        raise CompileError(_explain(error, function)) from error
    compiled = dispatcher.overloads[signature]
    if compiled.library.has_dynamic_globals:
        raise CompileError("it uses a global array over 1 MB, or a ctypes pointer; these cannot be compiled in")
    # Without `volatile`, keeping a cell's old value becomes a masked store, which is slow on some processors.
    module = llvm.parse_assembly(_VECTOR_STORE.sub("store volatile ", compiled.library.get_llvm_str()))
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.fndesc.llvm_func_name:
            value.name, value.linkage = symbol, "external"
        elif not value.is_declaration:
            value.linkage = "internal"
    cpu, features = target_cpu()
    target = llvm.Target.from_default_triple().create_target_machine(cpu=cpu, features=features, opt=3, jit=True)
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    imports = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if any(name.startswith(("NRT_", "Py", "_Py", "numba_gil")) for name in imports):
        raise CompileError(
            "it allocates memory or calls into Python (an array, a list, print); a block can use only numbers"
        )
    return ObjectCode(symbol, imports, target.emit_object(module))


def _jit(function: FunctionType, check_bounds: bool, callers: tuple[FunctionType, ...]) -> Any:
    """Return a numba dispatcher for a copy of the function, with its globals translated for compiled code."""
    if function in callers:
        raise CompileError(f"{function.__name__}() calls itself; write it as a loop")
    key = (cache_key.cache_key(function), check_bounds)
    if key not in _helpers:
        names = cache_key.names_used(function.__code__)

        def translate(value: Any, modules: tuple[ModuleType, ...] = ()) -> Any:
            if isinstance(value, Primitive):
                return lower(value)
            if is_struct(value):
                return value.dtype
            if helper := cache_key.helper_of(value):
                return _jit(helper, check_bounds, (*callers, function))
            if isinstance(value, EnumMeta) and issubclass(value, IntEnum):
                # Plain integers mix with the table's floats, which numba's own enum type does not.
                return _namespace(value.__name__, {name: int(member) for name, member in value.__members__.items()})
            if isinstance(value, IntEnum):
                return int(value)
            if cache_key.is_helper_module(value) and value not in modules:
                used = cache_key.members_used(vars(value), names)
                return _namespace(value.__name__, {name: translate(v, (*modules, value)) for name, v in used.items()})
            return value

        scope = {name: translate(value) for name, value in cache_key.globals_used(function).items()}
        cells = tuple(CellType(translate(cell.cell_contents)) for cell in function.__closure__ or ())
        copy = FunctionType(function.__code__, {"__name__": __name__, **scope}, None, function.__defaults__, cells)
        is_own = (function.__module__ or "").startswith("twinrig.")
        _helpers[key] = numba.njit(
            _nrt=False,  # makes allocation a compile error
            error_model="numpy",  # x / 0 is inf or NaN, which the limits catch, and costs no branch
            boundscheck=check_bounds or not is_own,  # a wrong index must not overwrite the tick's memory
            forceinline=True,
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
        )(copy)
        if is_own:
            _compile_once_for_all_constants(_helpers[key])
    return _helpers[key]


def _compile_once_for_all_constants(helper: Any) -> None:
    """Keep numba from specialising a helper for each constant argument, since inlining folds constants anyway.

    This is not applied to a user's helper, which may need the constant to index a tuple of mixed types.
    """
    template_for = helper.get_call_template
    helper.get_call_template = lambda given, named: template_for(tuple(map(numba.types.unliteral, given)), named)


def _namespace(name: str, members: dict[str, Any]) -> ModuleType:
    namespace = ModuleType(name)
    vars(namespace).update(members)
    return namespace


def _explain(error: Exception, function: FunctionType) -> str:
    """Extract the cause and its source line from numba's long error message."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    causes = [
        line.strip() for line in text.splitlines() if line.strip() and not line.startswith(("Failed in ", "During"))
    ]
    cause = causes[0] if causes else type(error).__name__
    if "NRT" in text or re.search(r"function (zeros|ones|empty|full|array|arange)\b", cause):
        cause = "it allocates memory (an array, a list or a string); a block can use only numbers"
    elif undefined := re.search(r"name '(\w+)' is not defined", text):
        for helper in _helpers_of(function):
            for instruction in dis.get_instructions(helper):
                if instruction.opname == "LOAD_GLOBAL" and instruction.argval == undefined[1] and instruction.positions:
                    return f"{helper.__code__.co_filename}:{instruction.positions.lineno}: {undefined[0]}"
    places = re.findall(r'File "([^"]+)", line (\d+)', text) + re.findall(r" at (\S+) \((\d+)\)", text)
    user_places = [f"{file}:{line}: " for file, line in places if "/numba/" not in file and not file.startswith("<")]
    return "".join(user_places[:1]) + cause


def _helpers_of(function: FunctionType) -> Iterator[FunctionType]:
    yield function
    for value in cache_key.globals_used(function).values():
        if helper := cache_key.helper_of(value):
            yield from _helpers_of(helper)
