from tests.data.samples import get_contents, load_path
from trident.data.demo import generate_demo
from trident.data.load import get_download_bytes, load_dataset


def test_demo_is_generated_once_and_is_valid():
    assert get_download_bytes("demo") == 0
    demo = load_dataset("demo")
    assert demo.count_by_split()["train"] == {"images": 1008, "seen_pairs": 48, "unseen_pairs": 0}
    assert demo.count_by_split()["val"] == {"images": 576, "seen_pairs": 48, "unseen_pairs": 8}
    assert set(demo.val.pairs) & set(demo.test.pairs) == set(demo.train.pairs)
    assert demo.warnings == ()
    assert all(len({pair[0], *demo.auxiliary[pair]}) == 4 for pair in demo.train.pairs)

    mtime = demo.train.images[0].stat().st_mtime_ns
    assert load_dataset("demo").train.images[0].stat().st_mtime_ns == mtime


def test_demo_is_deterministic(tmp_path):
    for name in "ab":
        generate_demo(tmp_path / name, images_per_pair=1)
    assert get_contents(load_path(tmp_path / "a")) == get_contents(load_path(tmp_path / "b"))
