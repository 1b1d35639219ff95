"""The options of the commands that train, and the resolved configuration of a sweep."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import urlsplit

from trident.config.options import Options, option
from trident.config.run import RunConfig, RunSpec
from trident.config.space import SearchSpace
from trident.errors import InputError

MAX_TRIALS = 10_000
MAX_SEEDS = 100
DEFAULT_MAX_TRIALS = 24  # for each family, if neither `trials` nor `hours` is set
RUN_THREADS = 1  # one thread per run uses cores fully, and rounds the same on any core count


@dataclass(frozen=True, kw_only=True)
class Sources(Options):
    columns: str | None = option(None, "a table's column names, as IMAGE,ATTRIBUTE,OBJECT")
    backbone: tuple[str, ...] = option(
        ("google/siglip2-base-patch16-224",), "one or more ViTs: model hub names or directories"
    )
    image_size: int | None = option(
        None, "side in pixels; each backbone's native size if unset", low=14, high=2048
    )
    resize: str = option(
        "own",
        "how an image is made square; own uses each backbone's default",
        choices=("own", "pad", "stretch", "crop"),
    )
    word_model: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "the language model that embeds the words"
    )
    word_vectors: str | None = option(None, "a GloVe-format file, instead of the word model")

    aux_file: str | None = option(None, "auxiliary attributes, in the format of aux_label.jsonl")
    aux_model: str | None = option(None, "the LLM to query: an OpenAI or hub name, or a directory")
    aux_url: str | None = option(
        None, "an OpenAI-compatible server, such as http://localhost:8000/v1, instead of OpenAI"
    )
    aux_concurrency: int = option(8, "concurrent requests to the LLM", low=1, high=256)

    allow_slow: bool = option(False, "run without a GPU even if that takes many hours")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.aux_url is not None:
            _check_url(self.aux_url)


def _check_url(url: str) -> None:
    """Reject a URL with a secret, since options are stored and logged. Never echo the URL."""
    if "@" in url or "?" in url:
        raise InputError(
            "--aux-url must not contain a password or a query. Put the key in OPENAI_API_KEY."
        )
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("--aux-url must look like http://localhost:8000/v1.")


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(Options):
    """The options of every command that trains on Ray. They may differ between launches."""

    parallel: int | None = option(None, "maximum concurrent runs; all that fit if unset", low=1)
    gpus_per_trial: float | None = option(
        None, "0.5 puts two runs on a GPU, 0 uses the CPU; 1 if there are GPUs", low=0, high=1
    )
    checkpoint_seconds: float | None = option(
        None, "interval between a run's checkpoints; 30 or more, by their cost, if unset", low=0
    )
    tracking_uri: str | None = option(
        None, "an MLflow server; mlflow.db in the sweep's directory if unset"
    )


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(ExecutionOptions):
    """The options of both `sweep` and `ablate`."""

    ablation_seeds: int = option(3, "seeds for each ablation variant", low=1, high=MAX_SEEDS)
    ablation_vectors: str | None = option(None, "a GloVe-format file, to ablate the word model")


@dataclass(frozen=True, kw_only=True)
class SweepOptions(LaunchOptions):
    trials: int | None = option(
        None,
        "trials for each searched family; raise it to extend a sweep. If unset, up to "
        f"{DEFAULT_MAX_TRIALS}, while they improve the score",
        low=1,
        high=MAX_TRIALS,
    )
    hours: float | None = option(
        None,
        "time budget of the whole sweep, over all launches; alone, it replaces --trials",
        low=0,
    )
    prune: bool = option(True, "stop runs that trail the others or no longer improve")
    start_from: str | None = option(None, "an earlier sweep, whose best trials are tried first")
    confirm_top: int = option(3, "best trials of each family to retrain", low=1, high=100)
    confirm_seeds: int = option(3, "new seeds for each retrained trial", low=1, high=MAX_SEEDS)
    ablate: bool = option(False, "ablate the best config of each searched family")
    splits: int = option(0, "additional splits, with other pairs held out", low=0, high=20)
    report_top_k: tuple[int, ...] = option(
        (1,), "values of k that the tables give besides --top-k, on test", low=1, high=100
    )
    feasibility_vectors: str | None = option(
        None, "a GloVe-format file for feasibility calibration; the sweep's word vectors if unset"
    )


@dataclass(frozen=True)
class SensitivityRequest:
    """What one launch of `trident sensitivity` varies."""

    settings: tuple[str, ...] = ()  # each is [FAMILY.]NAME[=VALUE,...]; the defaults if empty
    seed_count: int | None = None  # that of the last analysis, or else 3, if unset


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(Options):
    address: str | None = option(None, "a running Ray cluster to join: auto, or HOST:PORT")
    storage: str | None = option(
        None, "a shared directory or s3://BUCKET/PREFIX for the cache, checkpoints and state"
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    threads: int | None = option(
        None, "CPU threads, all cores if unset; rounding depends on the count", low=1, high=1024
    )


@dataclass(frozen=True)
class SearchConfig:
    """The search of one family."""

    space: SearchSpace  # without the settings that the user fixed
    references: Mapping[str, RunConfig]  # by name; they are the first trials, unless deferred
    # The others are as in `Preset`.
    portfolio: tuple[Mapping[str, Any], ...] = ()
    defers_references: bool = False
    compares_backbones: bool = False

    @property
    def trial_references(self) -> Mapping[str, RunConfig]:
        return {} if self.defers_references else self.references

    def drop_settings(self, names: Collection[str]) -> Self:
        """Return a copy that leaves the settings `names` at their default values."""
        return replace(self, space={k: v for k, v in self.space.items() if k not in names})


@dataclass(frozen=True)
class SweepConfig:
    """The result of combining presets, a config file and flags."""

    dataset: str  # a name or a path
    sources: Sources
    families: tuple[str, ...]  # those that may win
    # By family, with the baseline's. A trial overrides the searched settings of its family's.
    default_configs: Mapping[str, RunConfig]
    searches: Mapping[str, SearchConfig]  # by searched family, the default family first
    options: SweepOptions
    # The keys that the user set, such as "trials", "seed", "mine.lr" and "mine.space".
    explicit_options: frozenset[str] = frozenset()
    flag_names: frozenset[str] = frozenset()  # those of them that did not come from a file
    # For `trident train`: the thread count, and an ensemble's members with their weights.
    threads: int | None = None
    ensemble: tuple[tuple[RunSpec, float], ...] = field(default=(), compare=False)

    @property
    def shared_config(self) -> RunConfig:
        """The seed and the evaluation protocol, which are the same in every family."""
        return RunConfig.from_dict(vars(next(iter(self.default_configs.values()))))

    def replace_options(self, **options: Any) -> Self:
        return replace(self, options=replace(self.options, **options))
