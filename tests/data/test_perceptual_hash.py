import numpy as np
import pytest
from PIL import Image

from tests.data.test_duplicates import TRANSFORMS, compute_signatures, draw_product
from trident.data.duplicates import SIGNATURE_BYTES
from trident.data.perceptual_hash import compute_hashes, match_hashes

LABELS = [number % 5 for number in range(20)]


@pytest.mark.parametrize("name", ["reencoded", "large", "darker", "FLIP_LEFT_RIGHT", "ROTATE_90"])
def test_matches_only_copies_with_same_label(name):
    hashes = compute_hashes(compute_signatures(map(draw_product, range(20))))
    queries = compute_signatures(TRANSFORMS[name](draw_product(seed)) for seed in (7, 3, 99, 3))
    matches = match_hashes(queries, hashes, [2, 3, 0, "new"], LABELS)
    assert matches.tolist() == [True, True, False, False]


@pytest.mark.parametrize("object_side", [20, 40, 60, 120])
def test_objects_on_fixed_background_do_not_match(object_side):
    texture = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)
    scenes = [Image.fromarray(texture).resize((320, 320)) for _ in range(40)]
    for seed, scene in enumerate(scenes):
        scene.paste(draw_product(seed).resize((object_side, object_side)), (150, 150))
    references, queries = np.split(compute_signatures(scenes), 2)
    assert not match_hashes(queries, compute_hashes(references), LABELS, LABELS).any()


def test_blank_images_do_not_match():
    blanks = compute_signatures(Image.new("L", (9, 9), level) for level in (100, 255))
    assert not match_hashes(blanks[1:], compute_hashes(blanks[:1]), [0], [0]).any()


def test_hash_matches_stored_models():
    signature = (np.arange(SIGNATURE_BYTES) ** 2 % 251).astype(np.uint8)
    assert compute_hashes(signature[None]).tobytes().hex() == "0e6d2e09fd82ead8b6b3565ba677e72a"
