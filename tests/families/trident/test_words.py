import pytest
import torch

from trident.families.trident.words import standardize_words, whiten_words


def sample_near_parallel_words(count, width, seed):
    generator = torch.Generator().manual_seed(seed)
    return 10 * torch.randn(width, generator=generator) + torch.randn(
        count, width, generator=generator
    )


def test_standardize_words_gives_zero_mean_and_unit_variance():
    words = standardize_words(sample_near_parallel_words(30, 8, 0))
    torch.testing.assert_close(words.mean(0), torch.zeros(8), atol=1e-5, rtol=0)
    torch.testing.assert_close(words.std(0), torch.ones(8))


@pytest.mark.parametrize(("count", "width"), [(5, 64), (64, 64), (200, 16)])
@pytest.mark.parametrize("seed", range(3))
def test_whiten_words_equalizes_nonzero_singular_values(count, width, seed):
    words = whiten_words(sample_near_parallel_words(count, width, seed))
    singular_values, rank = torch.linalg.svdvals(words), min(count - 1, width)
    torch.testing.assert_close(singular_values[:rank], singular_values[0].expand(rank))
    assert (singular_values[rank:] < 1e-3).all()
    assert words.square().mean().item() == pytest.approx(1)


def test_whiten_words_keeps_duplicates_equal_and_finite():
    words = sample_near_parallel_words(6, 32, 0)
    words[1] = words[0]
    torch.testing.assert_close(whiten_words(words)[1], whiten_words(words)[0])
    assert whiten_words(torch.ones(4, 8)).isfinite().all()
