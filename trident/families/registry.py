"""Finding families: the built-in ones, and plugins from files, entry points and classes."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Literal

from trident.config.run import GradientConfig, RunConfig
from trident.config.space import filter_params, parse_space
from trident.errors import InputError, format_suggestion
from trident.families.base import Family, GradientFamily
from trident.families.plugin_code import SourceFiles, check_module_conflicts, compute_class_digest
from trident.files import get_cache_directory
from trident.records import ENSEMBLE, FULL_MODEL, WORD_VECTORS

DEFAULT_FAMILY = "trident"  # the subject of a result, and what `trident train` trains
BASELINE_FAMILY = "linear"  # fitted in every sweep
ENTRY_POINT_GROUP = "trident.families"
CODE_DIRECTORY = "code"  # of a sweep or a model: copies of its plugins' files

_VALID_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")
_RESERVED_NAMES = (ENSEMBLE, FULL_MODEL, WORD_VECTORS)

# A built-in or installed family's name, "FILE.py", "FILE.py:NAME", or a class.
FamilySpec = str | Path | type[Family]
FamilySpecs = FamilySpec | Sequence[FamilySpec]


@dataclass(frozen=True)
class PluginInfo:
    """What a sweep or a model stores to identify a plugin's code."""

    origin: Literal["file", "package", "class"]
    digest: str
    path: str | None = None  # of a file: absolute
    main_file: str | None = None  # of a file: relative to its copy's directory


@dataclass(frozen=True)
class Plugin:
    """All that another process needs to load a plugin."""

    name: str
    info: PluginInfo
    files: SourceFiles | None = None
    family_class: type[Family] | None = None  # if it has no file; Ray pickles it by value


_plugins: dict[str, tuple[Plugin, Family]] = {}


@cache
def get_builtin_families() -> dict[str, Family]:
    """Return them by name, the default family first and the baseline last."""
    packages = pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}.")
    modules = [import_module(package.name) for package in packages if package.ispkg]
    families = [family_class() for module in modules for family_class in _find_classes(module)]
    families.sort(
        key=lambda family: (family.name == BASELINE_FAMILY) - (family.name == DEFAULT_FAMILY)
    )
    return {family.name: family for family in families}


def get_family(name: str) -> Family:
    """Return a built-in family, or a plugin that this process has loaded."""
    return get_builtin_families().get(name) or _plugins[name][1]


def get_plugins(family_names: Iterable[str]) -> dict[str, Plugin]:
    """Return the loaded plugins among `family_names`."""
    return {name: _plugins[name][0] for name in family_names if name in _plugins}


def load_families(specs: FamilySpecs) -> tuple[str, ...]:
    """Load the families that the user asked for, which executes their code. Return their names."""
    loaded: dict[str, PluginInfo | None] = {}
    for spec in specs if isinstance(specs, list | tuple) else [specs]:
        for name in _load_spec(spec):
            info = _plugins[name][0].info if name in _plugins else None
            if loaded.setdefault(name, info) != info:
                raise InputError(f"Two of the families are named {name!r}. Rename one.")
    check_module_conflicts(plugin.files for plugin in get_plugins(loaded).values() if plugin.files)
    return tuple(loaded)


def get_family_spec(name: str) -> str:
    """Return the value of --family that loads the family `name` again."""
    path = _plugins[name][0].info.path if name in _plugins else None
    return f"{path}:{name}" if path else name


def install_plugins(plugins: Iterable[Plugin]) -> None:
    """Load a driver's plugins in a worker, whose machine may lack their files."""
    for plugin in plugins:
        if _is_loaded(plugin.name, plugin.info):
            continue
        if files := plugin.files:
            # The original files may read data that lies beside them.
            if not _is_unchanged(plugin.info):
                directory = get_cache_directory() / "plugins" / files.digest
                files.copy_to(directory)
                files = replace(files, root=directory)
            _load_files(files, plugin.name)
        elif plugin.family_class:
            _register_plugin(plugin.family_class, plugin.info)
        elif not (_load_entry_point(plugin.name) and _is_loaded(plugin.name, plugin.info)):
            raise InputError(
                f"This node lacks the driver's version of the package that provides the family "
                f"{plugin.name!r}. Install it on every node, or pass its file to --family."
            )


def save_plugin_code(family_names: Iterable[str], directory: Path) -> dict[str, PluginInfo]:
    """Copy plugins' files into a sweep's or a model's `directory`, and return what to store."""
    plugins = get_plugins(family_names)
    for name, plugin in plugins.items():
        if plugin.files:
            plugin.files.copy_to(_get_code_directory(directory, name, plugin.info))
    return {name: plugin.info for name, plugin in plugins.items()}


def restore_sweep_plugins(stored: Mapping[str, PluginInfo], directory: Path) -> None:
    """Load the plugins of the sweep in `directory`, to train more of it. They must be unchanged."""
    for name, info in stored.items():
        if not _is_loaded(name, info):
            if info.path and _is_unchanged(info):
                _load_files(SourceFiles.from_file(Path(info.path)), name)
            elif info.origin == "package":
                _load_entry_point(name)
        if not _is_loaded(name, info):
            raise InputError(
                f"The code of the family {name!r} has changed or is missing since {directory} "
                "began, so new runs would not be comparable. "
                f"{_describe_remedy(name, info, directory)} "
                "For a sweep of changed code, pass another --out."
            )


def require_model_plugins(stored: Mapping[str, PluginInfo], directory: Path) -> None:
    """Check that the user has loaded a model's plugins. No file that it names is executed."""
    for name, info in stored.items():
        if info.origin == "package" and name not in _plugins:
            _load_entry_point(name)
        # A package may be upgraded, and a notebook's class may have been moved to a file.
        origins = {info.origin, _plugins[name][0].info.origin} if name in _plugins else set()
        may_differ = origins and (
            info.origin == "package" or (info.origin == "class" and len(origins) > 1)
        )
        if not (may_differ or _is_loaded(name, info)):
            problem = (
                "differs from the code that trained it" if name in _plugins else "is not loaded"
            )
            raise InputError(
                f"{directory} is a model of the family {name!r}, whose code {problem}. Loading a "
                f"model executes no code by itself. {_describe_remedy(name, info, directory)}"
            )


def _get_code_directory(directory: Path, name: str, info: PluginInfo) -> Path:
    # Named by digest, so that replacing a model never changes the previous model's copy.
    return directory / CODE_DIRECTORY / f"{name}-{info.digest[:8]}"


def _describe_remedy(name: str, info: PluginInfo, directory: Path) -> str:
    if info.origin == "package":
        return "Install the version of its package that was used."
    if info.origin == "class":
        return "Pass the same class as `family` in Python."
    copy = _get_code_directory(directory, name, info) / (info.main_file or "")
    return (
        f"Pass --family an unchanged {info.path}, or the stored copy if you trust it: {copy} "
        "(`family=` in Python, TRIDENT_FAMILY for a served model)."
    )


def _is_loaded(name: str, info: PluginInfo) -> bool:
    return name in _plugins and _plugins[name][0].info.digest == info.digest


def _is_unchanged(info: PluginInfo) -> bool:
    try:
        return SourceFiles.from_file(Path(info.path or "")).digest == info.digest
    except InputError:
        return False


def _load_spec(spec: object) -> list[str]:
    if isinstance(spec, type) and issubclass(spec, Family):
        return _load_class(spec)
    if not isinstance(spec, str | Path):
        raise InputError(f"family must be a name, a .py file or a Family subclass, not {spec!r}.")
    text = str(spec).strip()
    if match := re.fullmatch(r"(.+\.py)(?::([^/]+))?", text):
        return _load_files(SourceFiles.from_file(Path(match[1]).expanduser().resolve()), match[2])
    if (name := text.lower()) in get_builtin_families() or _load_entry_point(name):
        return [name]
    if name in _plugins and _plugins[name][0].info.origin == "class":
        return [name]
    known = [*get_builtin_families(), *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]
    raise InputError(
        f"family must be {', '.join(known)} or the path of a .py file, not {text!r}."
        + format_suggestion(name, known)
    )


def _load_class(family_class: type[Family]) -> list[str]:
    for name, family in get_builtin_families().items():
        if type(family) is family_class:
            return [name]
    _validate_family(family_class)
    module = sys.modules.get(family_class.__module__)
    path = getattr(module, "__file__", None)
    is_importable = getattr(module, family_class.__qualname__, None) is family_class
    if path and is_importable and family_class.__module__ != "__main__":
        # Workers execute the file, so the driver must use that definition too.
        [name] = _load_files(SourceFiles.from_file(Path(path).resolve()), family_class.name)
        if _get_declarations(type(get_family(name))) != _get_declarations(family_class):
            raise InputError(
                f"{family_class.__name__} differs from its definition in {path}. Import it again, "
                "or subclass it instead of changing its attributes."
            )
        return [name]
    info = PluginInfo("class", compute_class_digest(family_class))
    return [_register_plugin(family_class, info)]


def _get_declarations(family_class: type[Family]) -> list[object]:
    classes = family_class, family_class.config_class, getattr(family_class, "model_class", None)
    declared = family_class.label, family_class.search_space, family_class.references
    return [*(cls and cls.__name__ for cls in classes), *declared, family_class.ablations]


def _load_files(files: SourceFiles, name: str | None) -> list[str]:
    """Load the family `name` of the main file, or all of its families if `name` is None."""
    path = files.root / files.main_file
    classes = _find_classes(files.execute_main_file())
    if not (selected := [cls for cls in classes if name in (None, cls.name, cls.__name__)]):
        expected = f"named {name!r}" if name else "that sets `name`"
        raise InputError(f"{path} defines no subclass of trident.plugin.Family {expected}.")
    info = PluginInfo("file", files.digest, str(path), files.main_file)
    return [_register_plugin(family_class, info, files) for family_class in selected]


def _load_entry_point(name: str) -> bool:
    """Return whether an installed package provides the family `name`."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            target = entry_point.load()
        except Exception as error:
            raise InputError(
                f"Cannot load the entry point {entry_point.value}: {error!r}"
            ) from error
        classes = _find_classes(target) if inspect.ismodule(target) else [target]
        if not (classes := [cls for cls in classes if getattr(cls, "name", None) == name]):
            raise InputError(f"The entry point {entry_point.value} has no family named {name!r}.")
        digest = SourceFiles.from_file(Path(inspect.getfile(classes[0]))).digest
        _register_plugin(classes[0], PluginInfo("package", digest))
        return True
    return False


def _find_classes(module: ModuleType) -> list[type[Family]]:
    """Return the named families that `module` defines, and not those that it imports."""
    return [
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, Family)
        and value.__module__ == module.__name__
        and "name" in vars(value)
    ]


def _register_plugin(
    family_class: type[Family], info: PluginInfo, files: SourceFiles | None = None
) -> str:
    _validate_family(family_class)
    name, shipped_class = family_class.name, family_class if info.origin == "class" else None
    _plugins[name] = Plugin(name, info, files, shipped_class), family_class()
    return name


def _validate_family(family_class: type[Family]) -> None:
    """Reject a faulty declaration now, and not in a worker after hours of extraction."""
    try:
        _check_declaration(family_class)
    except InputError as error:
        raise InputError(f"The family {family_class.__name__} is invalid: {error}") from None


def _check_declaration(family_class: type[Family]) -> None:
    name, config_class = vars(family_class).get("name"), family_class.config_class
    if name is None:
        raise InputError("it must set its own `name`.")
    variants = [*family_class.references.items(), *family_class.ablations.items()]
    for candidate in (name, *(variant_name for variant_name, _ in variants)):
        if not _VALID_NAME.fullmatch(candidate or "") or candidate in _RESERVED_NAMES:
            raise InputError(
                "its name, and those of its references and ablations, must match "
                f"{_VALID_NAME.pattern} and not be {' or '.join(_RESERVED_NAMES)}, "
                f"unlike {candidate!r}."
            )
    if name in get_builtin_families():
        raise InputError(f"{name!r} is the name of a built-in family. Set another `name`.")
    if clashes := family_class.references.keys() & family_class.ablations.keys():
        raise InputError(f"{clashes.pop()!r} names both a reference and an ablation.")
    missing = sorted(family_class.__abstractmethods__)
    is_gradient = issubclass(family_class, GradientFamily)
    if missing := missing + ["model_class"] * (
        is_gradient and not hasattr(family_class, "model_class")
    ):
        raise InputError(f"it must define {' and '.join(missing)}.")
    if not issubclass(config_class, base := GradientConfig if is_gradient else RunConfig):
        raise InputError(f"its config_class must be a subclass of {base.__name__}.")
    shared_names = RunConfig.get_specs().keys()
    subclasses = (base for base in config_class.__mro__ if not issubclass(RunConfig, base))
    for key in chain.from_iterable(map(inspect.get_annotations, subclasses)):
        # Otherwise a setting such as top_k would change how this family alone is scored.
        if hasattr(RunConfig, key) or key == "space":
            raise InputError(f"the name of its setting {key!r} is reserved. Rename it.")
    default_config = config_class()
    space = parse_space(family_class.search_space, config_class)
    for params in vars(family_class).get("portfolio", ()):  # a subclass may narrow the space
        for key in params.keys() - filter_params(params, space).keys():
            raise InputError(f"its portfolio has {key}={params[key]!r}, outside its search_space.")
    for variant_name, overrides in variants:
        if unknown := overrides.keys() - config_class.get_specs().keys():
            raise InputError(f"{variant_name!r} sets {unknown.pop()!r}, which is not a setting.")
        if shared := overrides.keys() & shared_names:
            raise InputError(f"{variant_name!r} sets {shared.pop()!r}, which all families share.")
        default_config.replace(**overrides)
