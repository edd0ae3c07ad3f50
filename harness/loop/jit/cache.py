"""Compiled code, kept in the user's cache folder under a hash of everything that shaped it.

Lends the other cores to work that holds the GIL, and whose results are files.
"""

import contextlib
import hashlib
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from twinrig.loop.jit import cache_key
from twinrig.loop.jit.loader import CompileError, ObjectCode, target_cpu
from twinrig.loop.threads import core_count, signal_when_parent_dies

_MOST_PROCESSES, _LEAST_ITEMS_EACH = 8, 3

Progress = Callable[[str, int, int], None]  # what is being compiled, how many are done, how many in all
_in_memory: dict[str, ObjectCode] = {}
_keys: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


@contextlib.contextmanager
def forked_help(work: Callable[[str], None], items: Sequence[str]) -> Iterator[None]:
    """While the caller goes through the items from the first, forks go through them from the last.

    Nothing waits for a fork or relies on one, so it does no harm if it fails, or finds a lock of another thread taken.
    """
    count = min(core_count(), _MOST_PROCESSES, len(items) // _LEAST_ITEMS_EACH) - 1
    forks: list[int] = []
    try:
        with contextlib.suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about those locks
            for number in range(count):
                if not (process := os.fork()):
                    _help(work, items[::-1][number::count])
                forks.append(process)
        yield
    finally:
        for process in forks:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)


def _help(work: Callable[[str], None], items: Sequence[str]) -> NoReturn:
    try:
        signal_when_parent_dies(signal.SIGKILL)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        # It must hold no port or lock of its parent. The numbers stay taken, since objects here still own them.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            os.dup2(nowhere, descriptor)
        for item in items:
            work(item)
    finally:
        os._exit(0)


def cache_folder() -> Path:
    if chosen := os.environ.get("TWINRIG_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "twinrig"


def object_code(entries: Mapping[str, Any], progress: Progress | None = None) -> dict[str, ObjectCode]:
    """The code of each named entry function, compiling those that are not in the cache."""
    symbols = {name: _symbol(function) for name, function in entries.items()}
    missing = list({symbol: name for name, symbol in symbols.items() if not _recall(symbol)}.values())
    if missing:
        _compile_all({name: (entries[name], symbols[name]) for name in missing}, progress or (lambda *_: None))
    return {name: _in_memory[symbol] for name, symbol in symbols.items()}


def is_compiled(entries: Mapping[str, Any]) -> bool:
    return all(_recall(_symbol(function)) for function in entries.values())


def _compile_all(missing: Mapping[str, tuple[Any, str]], progress: Progress) -> None:
    """Other cores only fill the cache. Whatever they have not finished is compiled here, so errors arise here."""
    names = list(missing)
    progress(names[0], 0, len(names))
    from twinrig.loop.jit.compiler import compile_entry, prepared

    def compile_if_missing(name: str) -> None:
        function, symbol = missing[name]
        if not _recall(symbol):
            _remember(compile_entry(function, symbol, _check_bounds()), cache_key.is_cacheable(_keys[function]))

    with prepared(), forked_help(compile_if_missing, names):
        for done, (name, following) in enumerate(zip(names, [*names[1:], ""], strict=True), 1):
            try:
                compile_if_missing(name)
            except CompileError as error:
                raise CompileError(f"{name} does not compile: {error}") from error
            progress(following, done, len(names))


def _check_bounds() -> bool:
    return os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0")


@cache
def _toolchain() -> str:
    here = Path(__file__).parent
    own = [(here / name).read_bytes() for name in ("compiler.py", "lowering.py")]
    return hashlib.sha256(repr((sys.version, version("numba"), target_cpu(), own)).encode()).hexdigest()


def _symbol(function: Any) -> str:
    if function not in _keys:  # a user's file is run afresh for each scenario, so its functions are new ones
        _keys[function] = cache_key.cache_key(function)
    key = f"{_toolchain()}{_check_bounds()}{_keys[function]}"
    return "twinrig_" + hashlib.sha256(key.encode()).hexdigest()[:32]


def _recall(symbol: str) -> bool:
    if symbol not in _in_memory:
        with contextlib.suppress(OSError, ValueError):
            _in_memory[symbol] = ObjectCode.from_bytes((cache_folder() / symbol).read_bytes())
    return symbol in _in_memory


def _remember(code: ObjectCode, on_disk: bool) -> None:
    _in_memory[code.symbol] = code
    if not on_disk:
        return
    # A cache that cannot be written costs time, not results.
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=cache_folder(), delete=False) as file:
            file.write(code.to_bytes())
        os.replace(file.name, cache_folder() / code.symbol)
