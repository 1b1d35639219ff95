"""Published results on the benchmarks, and the sweeps that they can be shown beside."""

from collections.abc import Iterable
from typing import NamedTuple

from trident.data.catalog import BENCHMARKS
from trident.records import Metrics, SweepRecord, World
from trident.results.worlds import get_own_world

_TOP_K = {"mit-states": 1, "ut-zappos": 1, "cgqa": 1, "vaw-czsl": 3}
# Other splits of VAW have the same words, which are all that its download is checked by.
_VAW_COUNTS = {"train": {"seen_pairs": 11_175, "images": 72_203}, "test": {"images": 10_856}}

_CLIP_BENCHMARKS = ("mit-states", "ut-zappos", "cgqa")
_CLIP_SOURCE = "the table in CAMS's repository (ybyangjing/CAMS, arXiv 2511.16378)"
# The AUC on each of `_CLIP_BENCHMARKS`, in the closed and in the open world.
_CLIP_AUCS = {
    "CSP": ((0.194, 0.330, 0.062), (0.057, 0.227, 0.012)),
    "DFSP": ((0.206, 0.369, 0.105), (0.068, 0.303, 0.024)),
    "Troika": ((0.221, 0.417, 0.124), (0.072, 0.330, 0.027)),
    "CAILA": ((0.234, 0.441, 0.148), (0.082, 0.328, 0.031)),
    "CAMS": ((0.242, 0.474, 0.174), (0.091, 0.403, 0.048)),
}
_VENUES = {"CSP": "ICLR 2023", "DFSP": "CVPR 2023", "Troika": "CVPR 2024", "CAILA": "WACV 2024"}
_ADAPTER_METHODS = ("Troika", "CAILA", "CAMS")


class PublishedResult(NamedTuple):
    method: str
    backbone: str
    metrics: Metrics  # on the test split

    @property
    def label(self) -> str:
        return f"{self.method}, published"


def list_published_results(sweep: SweepRecord, world: World, top_k: int) -> list[PublishedResult]:
    """Return the results that were measured on the sweep's data, in `world` and at `top_k`."""
    name = sweep.provenance.get("benchmark", "")  # set only if the data has the published counts
    if top_k != _TOP_K.get(name) or (name == "vaw-czsl" and not _has_vaw_counts(sweep)):
        return []
    benchmark, results = BENCHMARKS[name], []
    if world == "closed" and benchmark.paper_auc and benchmark.paper_hm:
        metrics = {"auc": benchmark.paper_auc, "best_hm": benchmark.paper_hm}
        results.append(PublishedResult("TRIDENT", "LLaVA-1.5", metrics))
    for method, aucs in _CLIP_AUCS.items() if name in _CLIP_BENCHMARKS else ():
        backbone = "CLIP ViT-L" + " with adapters" * (method in _ADAPTER_METHODS)
        auc = aucs[world != "closed"][_CLIP_BENCHMARKS.index(name)]
        results.append(PublishedResult(method, backbone, {"auc": auc}))
    return results


def get_published_metrics(sweep: SweepRecord) -> Metrics | None:
    """Return the TRIDENT paper's test metrics, if it used the sweep's dataset and protocol."""
    results = list_published_results(sweep, get_own_world(sweep), sweep.top_k)
    return next((result.metrics for result in results if result.method == "TRIDENT"), None)


def describe_sources(results: Iterable[PublishedResult], has_open_world: bool) -> str:
    """Return a caption's sentences on where `results` come from. Each starts with a space."""
    methods, text = dict.fromkeys(result.method for result in results), ""
    if "TRIDENT" in methods:
        text += (
            " TRIDENT's published figures, with LLaVA-1.5, are from its paper (arXiv 2411.12584)."
        )
    if names := [m + f" ({_VENUES.get(m)})" * (m in _VENUES) for m in methods if m in _CLIP_AUCS]:
        text += (
            f" The figures of {', '.join(names)} are from {_CLIP_SOURCE}. They use CLIP ViT-L, "
            f"and {', '.join(_ADAPTER_METHODS)} train adapters in it."
        )
        if has_open_world:
            text += " It gives one open-world figure, and the field reports that with feasibility."
    return text


def _has_vaw_counts(sweep: SweepRecord) -> bool:
    return all(
        counts.items() <= sweep.counts.get(split, {}).items()
        for split, counts in _VAW_COUNTS.items()
    )
