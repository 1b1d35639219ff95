import pytest

from tests.plugins.sources import EXAMPLES, write_plugin
from trident.families.registry import get_builtin_families
from trident.testing import check_family

SCORES = "embeddings[:, pairs[:, 0]] + embeddings[:, self.offset + pairs[:, 1]]"
EMBEDDINGS = "self.head(features[plugin.EMBEDDING]) * self.config.scale"
LOSS = "        return nn.functional.cross_entropy(scores"


@pytest.mark.parametrize(
    "family", [*get_builtin_families(), *sorted(EXAMPLES.glob("*.py"))], ids=str
)
def test_builtin_families_and_examples_conform(family):
    assert check_family(family) is None


def test_compcos_example_has_at_most_80_lines():
    assert len((EXAMPLES / "compcos.py").read_text().splitlines()) <= 80


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (SCORES, f"({SCORES}).log_softmax(1)", "depends on the other pairs"),
        (EMBEDDINGS, f"(e := {EMBEDDINGS}) - e.mean(0)", "depend on the other images"),
        (LOSS, LOSS + " * (1 + __import__('random').random())", "same seed gave another model"),
        (LOSS, "        self.n = getattr(self, 'n', 0) + 1\n" + LOSS + " / self.n", "resumed run"),
        (" * self.config.scale", "", "the ablation unscaled has no effect"),
        (EMBEDDINGS, EMBEDDINGS + " * [1, 1, 1, 1][int(self.config.scale)]", "scale=4.0 fails"),
    ],
)
def test_faulty_plugin_fails_the_check(tmp_path, old, new, expected):
    with pytest.raises(AssertionError, match=expected):
        check_family(write_plugin(tmp_path / "mine.py", (old, new)))
