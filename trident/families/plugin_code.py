"""A plugin's source code: finding its files, fingerprinting, copying and importing it."""

import ast
import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

from trident.errors import InputError
from trident.files import write_atomically

_INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_EXCLUDED_MODULES = {"trident", *sys.stdlib_module_names}


@dataclass(frozen=True)
class SourceFiles:
    """A Python file, and the local modules that it imports directly or indirectly."""

    root: Path  # the directory from which they are imported
    contents: Mapping[str, bytes]  # by path relative to `root`, the main file first

    @classmethod
    def from_file(cls, path: Path) -> Self:
        root = path.parent
        while (root / "__init__.py").is_file() and root != root.parent:
            root = root.parent
        contents: dict[str, bytes] = {}
        queue = [path, *_find_module_files(root, path.parent.relative_to(root).parts)]
        # Beside an installed package are other libraries, which are not part of the plugin.
        is_installed, package = (
            root.name in _INSTALL_DIRECTORY_NAMES,
            path.relative_to(root).parts[0],
        )
        for file in queue:
            if is_installed and file.relative_to(root).parts[0] != package:
                continue
            if (relative_path := file.relative_to(root).as_posix()) not in contents:
                contents[relative_path] = _read_source(file)
                queue += _find_imported_files(root, file, contents[relative_path])
        return cls(root, contents)

    @property
    def main_file(self) -> str:
        return next(iter(self.contents))

    @property
    def digest(self) -> str:
        """It ignores file names, so that a plugin can be moved or renamed."""
        digests = sorted(hashlib.sha256(content).digest() for content in self.contents.values())
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]

    def copy_to(self, directory: Path) -> Path:
        """Write the files under `directory`, and return the path of the main file."""
        for relative_path, content in self.contents.items():
            with write_atomically(directory / relative_path) as temporary_path:
                temporary_path.write_bytes(content)
        return directory / self.main_file

    def execute_main_file(self) -> ModuleType:
        """Run the main file as a new module, under a name that no other module has."""
        path, package = self.root / self.main_file, Path(self.main_file).parent.parts
        module = ModuleType(".".join([*package, f"_trident_plugin_{self.digest}"]))
        module.__file__, module.__package__ = str(path), ".".join(package)
        _finder.add_files(self)
        sys.modules[module.__name__] = module  # dataclasses look their module up
        try:
            exec(compile(self.contents[self.main_file], path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next(frame.lineno for frame in reversed(frames) if frame.filename == str(path))
            raise InputError(f"{path}:{line}: {type(error).__name__}: {error}") from error
        return module

    @property
    def imported_contents(self) -> dict[str, bytes]:
        return {path: content for path, content in self.contents.items() if path != self.main_file}


class _LocalModuleFinder:
    """Imports a plugin's local modules from its directory, which is not put on sys.path.

    Unrelated files there, such as a json.py, therefore cannot shadow anything.
    """

    def __init__(self) -> None:
        self._sources: dict[str, SourceFiles] = {}  # by top-level module name

    def add_files(self, files: SourceFiles) -> None:
        for name in {Path(path).parts[0].removesuffix(".py") for path in files.imported_contents}:
            # An earlier version of this plugin, or the caller, may have imported other code.
            if self._sources.get(name) != files:
                for loaded_name in [key for key in sys.modules if key.partition(".")[0] == name]:
                    del sys.modules[loaded_name]
            self._sources[name] = files
        if self._sources and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        importlib.invalidate_caches()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        files = self._sources.get(name)
        return PathFinder.find_spec(name, [str(files.root)]) if files else None


_finder = _LocalModuleFinder()


def check_module_conflicts(plugins: Iterable[SourceFiles]) -> None:
    """A process has one module of each name, so two plugins cannot import different ones."""
    owners: dict[str, SourceFiles] = {}
    for files in plugins:
        for path, content in files.imported_contents.items():
            name = Path(path).parts[0].removesuffix(".py")
            other = owners.setdefault(name, files)
            if other.root != files.root and other.contents.get(path) != content:
                raise InputError(
                    f"The plugins in {other.root} and {files.root} import different modules named "
                    f"{name!r}. Rename one of those modules."
                )


def _read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the family file {path}: {error.strerror}.") from None


def _find_imported_files(root: Path, path: Path, content: bytes) -> Iterator[Path]:
    """Yield the files under `root` that `content` imports, without executing it."""
    try:
        tree = ast.parse(content, path)
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: SyntaxError: {error.msg}") from None
    package = path.parent.relative_to(root).parts
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent: tuple[str, ...] = ()
            if isinstance(node, ast.ImportFrom):
                parent = package[: len(package) - node.level + 1] if node.level else ()
                parent += tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                yield from _find_module_files(root, (*parent, *alias.name.split(".")))


def _find_module_files(root: Path, name_parts: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files under `root` that importing a dotted name would execute."""
    if name_parts and name_parts[0] not in _EXCLUDED_MODULES:
        for length in range(1, len(name_parts) + 1):
            stem = root.joinpath(*name_parts[:length])
            yield from filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py")))


def _get_local_file(module: ModuleType | None) -> Path | None:
    """Return the source file of a module that is neither installed nor part of this package."""
    if not module or module.__name__.partition(".")[0] in _EXCLUDED_MODULES:
        return None
    path = Path(getattr(module, "__file__", None) or "")
    return (
        path if path.suffix == ".py" and _INSTALL_DIRECTORY_NAMES.isdisjoint(path.parts) else None
    )


def compute_class_digest(family_class: type) -> str:
    """Fingerprint a class that has no file of its own, such as one from a notebook cell.

    It covers the bytecode and constants that the class reaches within its own module, and the
    files of the local modules that it reaches.
    """
    digest, visited_ids = hashlib.sha256(), set()

    def visit_code(code: CodeType, namespace: Mapping[str, Any]) -> None:
        digest.update(code.co_code + repr(code.co_names).encode())
        for constant in code.co_consts:
            visit_code(constant, namespace) if inspect.iscode(constant) else visit_value(constant)
        for name in code.co_names:
            visit_value(namespace.get(name))

    def visit_value(value: Any) -> None:
        value = getattr(value, "fget", value) if isinstance(value, property) else value
        value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(value, bool | int | float | str):
            digest.update(repr(value).encode())
        elif isinstance(value, list | tuple | dict):
            for item in value.items() if isinstance(value, dict) else value:
                visit_value(item)
        elif isinstance(value, type | FunctionType | ModuleType) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            if not isinstance(value, ModuleType) and value.__module__ == family_class.__module__:
                visit_definition(value)
            elif path := _get_local_file(inspect.getmodule(value)):
                digest.update(SourceFiles.from_file(path).digest.encode())

    def visit_definition(definition: type | FunctionType) -> None:
        if isinstance(definition, FunctionType):
            visit_code(definition.__code__, definition.__globals__)
            visit_value([definition.__defaults__, inspect.getclosurevars(definition).nonlocals])
            return
        visit_value(definition.__bases__)
        for name, member in vars(definition).items():
            if not name.startswith("__") or name in ("__init__", "__post_init__", "__call__"):
                visit_value((name, member))

    visit_value(family_class)
    return digest.hexdigest()[:16]
