import pickle
import shutil
import sys
from importlib import import_module

import pytest

from tests.plugins.sources import PLUGIN, write_plugin
from trident import InputError
from trident.families import registry
from trident.families.plugin_code import SourceFiles, compute_class_digest
from trident.families.registry import get_family, get_plugins, install_plugins, load_families

IMPORT_SCALE = ("scale: float = 2.0", "scale: float = SCALE")


def execute_cell(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Mine"]


def write_two_file_plugin(directory, scale, name="mine"):
    path = write_plugin(
        directory / "method.py",
        IMPORT_SCALE,
        ('"mine"', f'"{name}"'),
        prefix="from layers import SCALE",
    )
    (directory / "layers.py").write_text(f"SCALE = {scale}")
    return path


def test_file_loads_with_label_and_inherited_limits(tmp_path):
    assert load_families(["TRIDENT", write_plugin(tmp_path / "a.py")]) == ("trident", "mine")
    family = get_family("mine")
    assert (family.label, family.config_class().lr) == ("mine", 0.02)
    with pytest.raises(InputError, match="lr must be from 0"):
        family.config_class(lr=-1)


def test_postponed_annotations_are_resolved(tmp_path):
    load_families(write_plugin(tmp_path / "a.py", prefix="from __future__ import annotations"))
    assert get_family("mine").config_class(scale="3").scale == 3.0


def test_suffix_selects_one_family_of_a_file(tmp_path):
    path = tmp_path / "a.py"
    path.write_text(PLUGIN + "\nclass Other(Mine):\n    name = 'other'\n")
    assert load_families(path) == ("mine", "other")
    assert load_families(f"{path}:other") == ("other",)


def test_plugins_with_conflicting_modules_load_in_turn_but_not_together(tmp_path):
    paths = [write_two_file_plugin(tmp_path / n, scale, n) for n, scale in (("a", 3), ("b", 4))]
    assert [get_family(*load_families(path)).config_class().scale for path in paths] == [3, 4]
    with pytest.raises(InputError, match="different modules named 'layers'"):
        load_families(paths)


def test_stored_copy_imports_its_own_modules_and_not_the_edited_ones(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "original")
    files = SourceFiles.from_file(write_two_file_plugin(tmp_path / "original", 3))
    copy = files.copy_to(tmp_path / "copy")
    edited = write_two_file_plugin(tmp_path / "original", 40)
    scales = [get_family(*load_families(path)).config_class().scale for path in (edited, copy)]
    assert scales == [40, 3]


def test_installed_plugin_excludes_the_libraries_beside_it(tmp_path):
    path = write_plugin(tmp_path / "site-packages/my_package.py")
    (tmp_path / "site-packages/torch.py").touch()
    assert list(SourceFiles.from_file(path).contents) == ["my_package.py"]


def test_class_that_differs_from_its_file_is_rejected(tmp_path, monkeypatch):
    write_plugin(tmp_path / "method.py")
    monkeypatch.syspath_prepend(tmp_path)
    family_class = import_module("method").Mine
    assert load_families(family_class) == ("mine",)
    with pytest.raises(InputError, match="must set its own `name`"):
        load_families(type("Unnamed", (family_class,), {}))
    family_class.search_space = {"scale": [8]}
    with pytest.raises(InputError, match="differs from its definition"):
        load_families(family_class)


def test_notebook_class_is_tied_to_the_local_modules_that_it_uses(tmp_path, monkeypatch):
    path = write_plugin(tmp_path / "method.py")
    monkeypatch.syspath_prepend(tmp_path)
    cell = "from method import *\nclass Mine(plugin.GradientFamily):\n"
    cell += "    name, model_class = 'mine', MineModel"
    load_families(execute_cell(cell))
    stored = {"mine": get_plugins(["mine"])["mine"].info}
    write_plugin(path, ("] + embeddings", "] - embeddings"))
    load_families(execute_cell(cell))
    with pytest.raises(InputError, match="differs from the code that trained it"):
        registry.require_model_plugins(stored, tmp_path)


def test_package_module_loads_with_relative_imports(tmp_path):
    path = write_plugin(
        tmp_path / "lab/method.py", IMPORT_SCALE, prefix="from .layers import SCALE"
    )
    (tmp_path / "lab/__init__.py").touch()
    (tmp_path / "lab/layers.py").write_text("SCALE = 3")
    (tmp_path / "lab/unrelated.py").touch()
    load_families(path)
    assert get_family("mine").config_class().scale == 3
    expected = {"lab/method.py", "lab/__init__.py", "lab/layers.py"}
    assert get_plugins(["mine"])["mine"].files.contents.keys() == expected


def test_digest_covers_imported_files_but_not_the_location(tmp_path):
    digests = [
        SourceFiles.from_file(write_two_file_plugin(tmp_path / name, scale)).digest
        for name, scale in (("a", 3), ("moved", 3), ("edited", 4))
    ]
    assert digests[0] == digests[1] != digests[2]


def test_worker_without_the_files_loads_the_shipped_copy(tmp_path, monkeypatch):
    load_families(write_two_file_plugin(tmp_path / "driver", 3))
    payload = pickle.dumps(list(get_plugins(["mine"]).values()))
    shutil.rmtree(tmp_path / "driver")
    monkeypatch.setattr(registry, "_plugins", {})
    del sys.modules["layers"]
    install_plugins(pickle.loads(payload))
    assert get_family("mine").config_class().scale == 3


def test_entry_point_loads_an_installed_package(tmp_path, monkeypatch):
    write_plugin(tmp_path / "my_package.py")
    (metadata := tmp_path / "my_package-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[trident.families]\nmine = my_package:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_families("mine") == ("mine",)
    stored = {"mine": get_plugins(["mine"])["mine"].info}

    monkeypatch.setattr(registry, "_plugins", {})
    registry.require_model_plugins(stored, tmp_path)
    assert type(get_family("mine")).__module__ == "my_package"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scale: float = 2.0", "scale: float = 3.0"),
        ("] + embeddings", "] - embeddings"),
        ("4.0", "5.0"),
    ],
)
def test_notebook_class_digest_follows_its_code(old, new):
    original, repeated = (
        compute_class_digest(execute_cell(p + PLUGIN)) for p in ("", "# comment\n")
    )
    assert original == repeated != compute_class_digest(execute_cell(PLUGIN.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('name = "mine"', "", "defines no subclass"),
        ('"mine"', '"trident"', "built-in family"),
        ('"mine"', '"../mine"', "must match"),
        ("    lr: float = 0.02", "    lr = 0.02", "needs a type"),
        ("    lr: float = 0.02", "    top_k: int = 5", "'top_k' is reserved"),
        ("    lr: float = 0.02", "    metric: str = 'cosine'", "'metric' is reserved"),
        ('{"scale": 1.0}', '{"seed": 1}', "all families share"),
        ('"unscaled"', '"full"', "must match"),
        ("    model_class = MineModel\n", "", "must define model_class"),
        ("@dataclass(frozen=True, kw_only=True)", "", "needs the decorator"),
        ("scale: float = 2.0", "scale: list = None", "type bool, int"),
        ('{"scale": {"low"', '{"scal": {"low"', "Did you mean 'scale'"),
        ('{"scale": 1.0}', '{"size": 1.0}', "'size', which is not a setting"),
        ("import torch\n", "import no_such_module\n", r"a\.py:4: ModuleNotFoundError"),
        ("class Mine(", "class Mine((", r"a\.py:\d+: SyntaxError"),
    ],
)
def test_invalid_plugin_is_rejected_with_its_cause(tmp_path, old, new, expected):
    with pytest.raises(InputError, match=expected):
        load_families(write_plugin(tmp_path / "a.py", (old, new)))


def test_unknown_or_conflicting_families_are_rejected(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'gaussian'"):
        load_families("gausian")
    with pytest.raises(InputError, match="Cannot read the family file"):
        load_families(tmp_path / "missing.py")
    with pytest.raises(InputError, match="Two of the families are named 'mine'"):
        load_families(
            [write_plugin(tmp_path / "a.py"), write_plugin(tmp_path / "b.py", ("2.0", "3.0"))]
        )
