import pytest
import torch
from torch.nn import functional

from trident.features.pair_table import PairTable


@pytest.mark.parametrize("has_remainder", [False, True])
def test_cosines_match_materialized_vectors(has_remainder):
    torch.manual_seed(0)
    remainder = torch.randn(3, 4, 8) if has_remainder else None
    table = PairTable(torch.randn(3, 8), torch.randn(4, 8), remainder)
    vectors = table.attributes[:, None] + table.objects + (remainder if has_remainder else 0)
    images, pairs = functional.normalize(torch.randn(5, 8)), torch.tensor([[2, 3], [0, 1], [2, 0]])
    expected = images @ functional.normalize(vectors[pairs.unbind(1)]).T
    torch.testing.assert_close(table.compute_cosines(images, pairs), expected)
