"""The compile cache: object code in the user's cache folder, stored under a hash of everything that affects it."""

import contextlib
import hashlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import NoReturn, cast
from weakref import WeakKeyDictionary

import platformdirs

from twinrig.loop.jit import cache_key
from twinrig.loop.jit.loader import CompileError, Entry, ObjectCode, target_cpu
from twinrig.loop.threads import core_count, signal_when_parent_dies
from twinrig.util.atomic import replacing_output
from twinrig.util.errors import FileError

_MAX_PROCESSES, _MIN_ITEMS_PER_PROCESS = 8, 3

Progress = Callable[[str, int, int], None]  # (name being compiled, number done, total)
_in_memory: dict[str, ObjectCode] = {}
_keys: WeakKeyDictionary[Entry, str] = WeakKeyDictionary()


@contextlib.contextmanager
def forked_workers(work: Callable[[str], None], items: Sequence[str]) -> Iterator[None]:
    """Fork workers that process the items from the last, while the caller processes them from the first.

    Compiling holds the GIL, so it needs processes, and their results are files. The caller never waits for a worker or
    depends on one. So it is harmless if a worker fails, or blocks on a lock that another thread held at the fork.
    """
    count = min(core_count(), _MAX_PROCESSES, len(items) // _MIN_ITEMS_PER_PROCESS) - 1
    workers: list[int] = []
    try:
        with contextlib.suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # the warning about forking a process that has threads
            for number in range(count):
                if not (pid := os.fork()):
                    _run_worker(work, items[::-1][number::count])
                workers.append(pid)
        yield
    finally:
        for pid in workers:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _run_worker(work: Callable[[str], None], items: Sequence[str]) -> NoReturn:
    try:
        signal_when_parent_dies(signal.SIGKILL)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        # Release the parent's ports and locks. The descriptors are not closed, since Python objects still own them.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            os.dup2(null, descriptor)
        for item in items:
            work(item)
    finally:
        os._exit(0)


def cache_folder() -> Path:
    """Return the folder that TWINRIG_CACHE names, or else the user's cache folder for twinrig."""
    return Path(os.environ.get("TWINRIG_CACHE") or platformdirs.user_cache_dir("twinrig"))


def object_code(entries: Mapping[str, Entry], progress: Progress | None = None) -> dict[str, ObjectCode]:
    """Return the code of each named entry function, compiling those that are not in the cache."""
    symbols = {name: _symbol(function) for name, function in entries.items()}
    missing = list({symbol: name for name, symbol in symbols.items() if not _load(symbol)}.values())
    if missing:
        _compile_all({name: (entries[name], symbols[name]) for name in missing}, progress or (lambda *_: None))
    return {name: _in_memory[symbol] for name, symbol in symbols.items()}


def is_compiled(entries: Mapping[str, Entry]) -> bool:
    return all(_load(_symbol(function)) for function in entries.values())


def _compile_all(missing: Mapping[str, tuple[Entry, str]], progress: Progress) -> None:
    """Compile the missing entries. Workers only fill the cache, so any error is raised in this process."""
    names = list(missing)
    progress(names[0], 0, len(names))
    from twinrig.loop.jit.compiler import compile_entry, prepared

    def compile_if_missing(name: str) -> None:
        function, symbol = missing[name]
        if not _load(symbol):
            code = compile_entry(cast(FunctionType, function), symbol, _check_bounds())
            _store(code, cache_key.is_cacheable(_keys[function]))

    with prepared(), forked_workers(compile_if_missing, names):
        for done, (name, next_name) in enumerate(zip(names, [*names[1:], ""], strict=True), 1):
            try:
                compile_if_missing(name)
            except CompileError as error:
                raise CompileError(f"{name} does not compile: {error}") from error
            progress(next_name, done, len(names))


def _check_bounds() -> bool:
    return os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0")


@cache
def _toolchain() -> str:
    here = Path(__file__).parent
    sources = [(here / name).read_bytes() for name in ("compiler.py", "lowering.py")]
    return hashlib.sha256(repr((sys.version, version("numba"), target_cpu(), sources)).encode()).hexdigest()


def _symbol(function: Entry) -> str:
    if function not in _keys:  # weak keys, because a user's file is run again for each scenario
        _keys[function] = cache_key.cache_key(cast(FunctionType, function))
    key = f"{_toolchain()}{_check_bounds()}{_keys[function]}"
    return "twinrig_" + hashlib.sha256(key.encode()).hexdigest()[:32]


def _load(symbol: str) -> bool:
    """Load a symbol's code into memory if it is in the cache, and return whether it is."""
    if symbol not in _in_memory:
        with contextlib.suppress(OSError, ValueError):
            _in_memory[symbol] = ObjectCode.from_bytes((cache_folder() / symbol).read_bytes())
    return symbol in _in_memory


def _store(code: ObjectCode, on_disk: bool) -> None:
    _in_memory[code.symbol] = code
    if not on_disk:
        return
    with contextlib.suppress(OSError, FileError):  # an unwritable cache only makes the next start slower
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing_output(cache_folder() / code.symbol) as draft:
            draft.write_bytes(code.to_bytes())
