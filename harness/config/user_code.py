"""Isolated import of a user's Python file, with a record of the modules and data files that it uses."""

import ast
import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from twinrig.util.digests import file_digest, parse_source, source_digest
from twinrig.util.errors import ConfigError

_STANDARD_LIBRARY = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/usr/share/", "/usr/lib/")
_GENERATED = re.compile(r"/(site-packages|dist-packages|__pycache__|[^/]+\.(egg|dist)-info)/")
_TWINRIG_DEPENDENCIES = frozenset({"twinrig", "numba", "numpy", "scipy", "pydantic"})
_DYNAMIC_IMPORTERS = frozenset({"importlib", "pickle"})  # these import modules that no statement names

_import_lock = threading.RLock()  # `sys.modules` and `sys.path` belong to the whole process
_recorders: list[tuple["UserCode", int]] = []  # each with the thread that is running it


@lru_cache(16384)
def _is_user_file(file: str, folder: str) -> bool:
    """Whether a file is the user's own, and not part of Python, the system or an installed package."""
    if file.startswith(_STANDARD_LIBRARY) and not folder.startswith(_STANDARD_LIBRARY):
        return False
    if file.startswith(folder + os.sep):
        return not _GENERATED.search(file.removeprefix(folder))
    return not (file.startswith((*_STANDARD_LIBRARY, *_SYSTEM_FOLDERS)) or _GENERATED.search(file))


def is_twinrig_module(module_name: str | None) -> bool:
    """Whether a module is part of twinrig."""
    return (module_name or "").partition(".")[0] == "twinrig"


class UserCode:
    """A Python file with the user's modules that it imports. They are loaded afresh, and hidden from other code."""

    def __init__(self, path: Path) -> None:
        """Execute the file. Raises ConfigError."""
        self.path, self._folder = path, str(path.parent)
        self.packages: dict[str, str] = {}  # the installed distributions that it imports, with their versions
        self.imports_late = False  # whether a function imports one of the user's modules when it is called
        self._digests: dict[Path, str] = {}
        self._files_read: set[Path] = set()
        self._files_written: set[Path] = set()
        self._modules: dict[str, ModuleType] = {}
        self._search_path = [self._folder]
        self.module = ModuleType("twinrig_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12])
        self.module.__file__ = str(path)
        sys.modules[self.module.__name__] = self.module
        importlib.invalidate_caches()
        try:
            with self.isolated(), self.recording():
                exec(self.compile(path), vars(self.module))
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            place = f"{path}:{frames[-1].lineno}: " if frames else ""
            raise ConfigError(f"cannot be imported: {place}{type(error).__name__}: {error}", "kind") from error
        self._follow_imports()

    def files(self) -> dict[Path, str]:
        """Return the digest of each file used so far. Files that the code also wrote are output, and are left out."""
        for path in self._files_read - self._files_written - self._digests.keys():
            if path.is_file():
                self._digests[path] = file_digest(path)
        return dict(self._digests)

    def compile(self, path: Path) -> CodeType:
        """Compile from source, because the timestamp of cached bytecode is too coarse to detect a quick edit."""
        tree = parse_source(path)
        self._digests[path.resolve()] = source_digest(tree)
        return compile(tree, str(path), "exec", dont_inherit=True)

    def is_user_file(self, file: str | None) -> bool:
        return bool(file) and _is_user_file(str(file), self._folder)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the files that this thread opens in the block, and those that the code opens in its own threads."""
        _install_audit_hook()
        _recorders.append(entry := (self, threading.get_ident()))
        try:
            yield
        finally:
            _recorders.remove(entry)

    def record_open(self, file: str, flags: int) -> None:
        path = os.path.realpath(file)
        if not self.is_user_file(path):
            return
        if flags & os.O_ACCMODE == os.O_WRONLY or flags & (os.O_TRUNC | os.O_APPEND):
            self._files_written.add(Path(path))
        else:
            self._files_read.add(Path(path))

    def owns(self, frame: FrameType) -> bool:
        """Whether the frame runs this file, or a module that was imported for it."""
        return Path(frame.f_code.co_filename) in (self.path, *self._digests)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Swap in this file's folder and modules, and hide other user modules, so that module names cannot clash."""
        with _import_lock:
            search_path, finder = list(sys.path), _SourceFinder(self)
            hidden = self._take_modules()
            sys.modules.update(self._modules)
            sys.path[:0] = self._search_path
            sys.meta_path.insert(0, finder)
            try:
                yield
            finally:
                sys.meta_path.remove(finder)
                self._modules = self._take_modules()
                sys.modules.update(hidden)
                self._search_path = list(dict.fromkeys([*(e for e in sys.path if e not in search_path), self._folder]))
                sys.path[:] = search_path

    def _take_modules(self) -> dict[str, ModuleType]:
        """Remove the users' own packages from `sys.modules`, and return them with their submodules."""
        loaded = dict(sys.modules)
        tops = {name for name, module in loaded.items() if "." not in name and self._is_reloadable(name, module)}
        return {name: sys.modules.pop(name) for name in loaded if name.partition(".")[0] in tops} if tops else {}

    def _is_reloadable(self, name: str, module: ModuleType) -> bool:
        if (
            name == "__main__"
            or is_twinrig_module(name)
            or name.startswith("twinrig_user_")
            or name in sys.stdlib_module_names
        ):
            return False
        attributes = getattr(module, "__dict__", {})  # asking a lazy module for an attribute would load it
        if file := attributes.get("__file__"):
            return str(file).endswith(".py") and self.is_user_file(file)
        return any(self.is_user_file(f"{folder}/") for folder in attributes.get("__path__") or ())

    def _follow_imports(self) -> None:
        """Add the modules that the source names but has not imported yet, and the installed packages."""
        sources = [path for path in self._digests if path.suffix == ".py"]
        for source in sources:
            for names, folders in self._imports_of(source):
                for file in _files_of(names, folders):
                    if not self.is_user_file(str(file)):
                        self.packages |= _distributions_of(names[0])
                    elif file not in self._digests:
                        self._digests[file], self.imports_late = file_digest(file), True
                        sources += [file] if file.suffix == ".py" else []

    def _imports_of(self, source: Path) -> Iterator[tuple[list[str], list[Path]]]:
        """Yield each imported name, split at its dots, and the folders in which its first part is searched for."""
        try:
            tree = parse_source(source)
        except SyntaxError:
            return
        at_top_level = set(map(id, tree.body))
        for node in ast.walk(tree):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for names in (
                f"{module}.{alias.name}".split(".") if module else alias.name.split(".") for alias in node.names
            ):
                self.imports_late |= names[0] in _DYNAMIC_IMPORTERS
                if level or not (names[0] in sys.stdlib_module_names or names[0] in _TWINRIG_DEPENDENCIES):
                    self.imports_late |= id(node) not in at_top_level and names[0] in self._modules
                    yield names, list(source.parents[level - 1 : level]) if level else self._search_folders(names[0])

    def _search_folders(self, top_level_name: str) -> list[Path]:
        folders = [Path(entry or ".") for entry in (*self._search_path, *sys.path)]
        with contextlib.suppress(ImportError, ValueError, AttributeError):  # an editable install is on no path
            origin = Path(importlib.util.find_spec(top_level_name).origin)  # type: ignore[union-attr, arg-type]
            folders.append(origin.parents[1] if origin.stem == "__init__" else origin.parent)
        return folders


def _files_of(names: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the file of each package and module along a dotted name, without importing any."""
    for name in names:
        candidates = (file for folder in folders for file in (folder / name / "__init__.py", folder / f"{name}.py"))
        if file := next(filter(Path.is_file, candidates), None):
            yield file.resolve()
            folders = [file.parent] if file.stem == "__init__" else []
        else:
            folders = [folder / name for folder in folders]


@cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def _distributions_of(top_level_name: str) -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in _distributions().get(top_level_name, ())}


class _SourceLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, code: UserCode) -> None:
        super().__init__(name, path)
        self._code = code

    def get_code(self, _name: str) -> CodeType:
        return self._code.compile(Path(self.path))


class _SourceFinder:
    """An import hook that finds modules as Python does, and compiles the user's own with `UserCode`."""

    def __init__(self, code: UserCode) -> None:
        self._code, self._thread = code, threading.get_ident()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if is_twinrig_module(name) or threading.get_ident() != self._thread:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _SourceFinder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.has_location and spec.origin and self._code.is_user_file(spec.origin):
            if spec.origin.endswith(".py"):
                spec.loader = _SourceLoader(name, spec.origin, self._code)
            else:  # a compiled extension
                self._code.record_open(spec.origin, os.O_RDONLY)
        return spec


def _is_opened_by_user(code: UserCode, frame: FrameType | None, is_recording_thread: bool) -> bool:
    """Whether the user's code is opening a file, judged by the call stack.

    A library may read its own settings when it is first imported, which must not change a fingerprint.
    """
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        module_name = frame.f_globals.get("__name__")
        if is_twinrig_module(module_name):
            return False
        if code.owns(frame) or (
            is_recording_thread and module_name and code.is_user_file(frame.f_globals.get("__file__"))
        ):
            return True
        frame = frame.f_back
    return False


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "ctypes.dlopen") or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    for code, thread in tuple(_recorders):
        if _is_opened_by_user(code, sys._getframe(1), thread == threading.get_ident()):
            code.record_open(os.fsdecode(arguments[0]), arguments[2] if event == "open" else os.O_RDONLY)


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit)
