"""Preparing a dataset: determine the required inputs, check resources, build missing inputs."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path

from trident.backbones.backbone import Backbone, describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.spec import BackboneSpec
from trident.config.sweep import Sources, SweepConfig
from trident.data.catalog import NAMED_DATASETS, expand_user_path, get_benchmark_name
from trident.data.dataset import Auxiliary, Dataset
from trident.data.labels import get_label_key
from trident.data.load import get_download_bytes, load_dataset
from trident.errors import InputError
from trident.features import checks
from trident.features.auxiliary import collect_auxiliary_attributes
from trident.features.cache import RestoreFile, is_valid_array_file, skip_restore
from trident.features.embeddings import WordSource, build_connector, build_prompt_embeddings
from trident.features.jobs import JobRunner, run_jobs_locally
from trident.features.prepared import PreparedDataset, sort_by_digest
from trident.features.requirements import FeatureRequirements
from trident.features.store import FeatureStore
from trident.features.training_data import Vocabulary


def prepare_dataset(
    config: SweepConfig,
    get_requirements: Callable[[Mapping[str, BackboneSpec]], Mapping[str, FeatureRequirements]],
    run_jobs: JobRunner = run_jobs_locally,
    restore_file: RestoreFile = skip_restore,
    *,
    dataset: Dataset | None = None,
    auxiliary: Auxiliary | None = None,
) -> PreparedDataset:
    """Cache every required input of `config.dataset`.

    Args:
        config: Names the dataset and the pretrained models.
        get_requirements: Maps specs to requirements, both keyed by backbone name. A backbone that
            its result omits is not run.
        run_jobs: Runs the pretrained models.
        restore_file: Downloads cache files that another machine built.
        dataset: The dataset, if the caller has already loaded it.
        auxiliary: Auxiliary attributes to use instead of collecting them.
    """
    sources = resolve_sources(config.sources)
    download_bytes = 0 if dataset else get_download_bytes(config.dataset)
    if not (download_bytes or dataset):  # report invalid data before any model is looked up
        dataset = load_dataset(config.dataset, sources.columns)
    backbones = _describe_backbones(sources, is_explicit="backbone" in config.explicit_options)
    requirements = get_requirements({name: backbone.spec for name, backbone in backbones.items()})
    backbones = {name: backbones[name] for name in requirements}
    all_requirements = reduce(or_, requirements.values())
    word_source = WordSource.from_sources(sources) if all_requirements.word_vectors else None
    plan = checks.ExtractionPlan(
        sources,
        backbones,
        requirements,
        word_source,
        runs_locally=run_jobs is run_jobs_locally,
        cpu_requested=config.options.gpus_per_trial == 0,
        trial_epochs=max(
            (config.default_configs[f].max_epochs for f in config.searches), default=0
        ),
    )
    if download_bytes:
        checks.check_before_download(plan, config.dataset, download_bytes, restore_file)
    dataset = dataset or load_dataset(config.dataset, sources.columns)
    dataset = _verify_benchmark_name(dataset, config.dataset)

    stores = {name: FeatureStore(backbone) for name, backbone in backbones.items()}
    splits = list(dataset.splits.values())
    missing_segments = {
        name: store.find_missing_segments(splits, requirements[name].image_features, restore_file)
        for name, store in stores.items()
    }
    checks.check_before_extraction(plan, dataset, missing_segments)

    if auxiliary is None and all_requirements.auxiliary_attributes:
        auxiliary = collect_auxiliary_attributes(dataset, sources, run_jobs, restore_file)
    auxiliary = auxiliary or Auxiliary({}, None, None)
    vocabulary = _build_vocabulary(dataset, auxiliary)
    word_vectors_path = None
    if word_source:
        word_vectors_path = _build_word_vectors(word_source, vocabulary, run_jobs, restore_file)
    prompt_embeddings_paths = {}
    for name, backbone in backbones.items():
        if requirements[name].connector:
            build_connector(backbone, run_jobs, restore_file)
        if requirements[name].prompt_embeddings:
            prompt_embeddings_paths[name] = build_prompt_embeddings(
                backbone, vocabulary, dataset.train.pairs, run_jobs, restore_file
            )
        stores[name].build_segments(missing_segments[name], run_jobs)

    image_sizes = {backbone.image_size for backbone in backbones.values()}
    return PreparedDataset(
        dataset_spec=resolve_dataset_spec(config.dataset),
        dataset=sort_by_digest(dataset),
        sources=replace(sources, image_size=min(image_sizes)) if len(image_sizes) == 1 else sources,
        stores=stores,
        requirements=requirements,
        vocabulary=vocabulary,
        word_source_id=str(word_source) if word_source else None,
        word_vectors_path=word_vectors_path,
        auxiliary=auxiliary,
        prompt_embeddings_paths=prompt_embeddings_paths,
    )


def resolve_sources(sources: Sources) -> Sources:
    """Return `sources` made independent of the working directory and the environment."""
    paths = {
        name: _resolve_if_local(value)
        for name in ("word_model", "word_vectors", "aux_file")
        if (value := getattr(sources, name))
    }
    aux_url = sources.aux_url or os.environ.get("OPENAI_BASE_URL") or None
    backbone_names = [_resolve_if_local(name) for name in sources.backbone]
    return Sources.from_dict(
        vars(sources) | paths | {"aux_url": aux_url, "backbone": backbone_names}
    )


def resolve_dataset_spec(dataset_spec: str) -> str:
    """Return the name of a built-in dataset unchanged, and otherwise the absolute path."""
    return (
        dataset_spec
        if dataset_spec in NAMED_DATASETS
        else str(expand_user_path(dataset_spec).absolute())
    )


def _resolve_if_local(name: str) -> str:
    path = expand_user_path(name)
    return str(path.absolute()) if path.exists() else name


def _describe_backbones(sources: Sources, is_explicit: bool) -> dict[str, Backbone]:
    # No image size suits every patch size, so it is exact only for one explicitly named backbone.
    exact = is_explicit and len(sources.backbone) == 1
    backbones, problems = {}, []
    for name in sources.backbone:
        try:
            model = pin_model(name)
            backbone = describe_backbone(model, sources.image_size, sources.resize, exact=exact)
        except InputError as error:
            problems.append(str(error))
            continue
        backbones[name] = backbone
        if sources.image_size not in (None, backbone.image_size):
            print(
                f"note: {name} runs at {backbone.image_size} px, a multiple of its patch size.",
                file=sys.stderr,
            )
    checks.raise_problems(problems)
    return backbones


def _build_vocabulary(dataset: Dataset, auxiliary: Auxiliary) -> Vocabulary:
    """Merge auxiliary attributes that differ from a label, or each other, only in spelling."""
    canonical_words = {
        get_label_key(label): label for label in dataset.objects + dataset.attributes
    }
    auxiliary_words = {
        canonical_words.setdefault(get_label_key(word), word)
        for words in auxiliary.words.values()
        for word in words
    }
    return Vocabulary(dataset.attributes, dataset.objects, tuple(sorted(auxiliary_words)))


def _build_word_vectors(
    word_source: WordSource, vocabulary: Vocabulary, run_jobs: JobRunner, restore_file: RestoreFile
) -> Path:
    restore_file(path := word_source.get_cache_path(vocabulary.words))
    if run_jobs is run_jobs_locally and not is_valid_array_file(path):
        checks.raise_problems(checks.check_disk_space(word_source.get_pending_downloads()))
    return word_source.build_vectors(vocabulary.words, run_jobs)


def _verify_benchmark_name(dataset: Dataset, dataset_spec: str) -> Dataset:
    """Clear `dataset.benchmark` unless `dataset_spec` selects that benchmark's preset."""
    if dataset.benchmark in (None, dataset_spec):
        return dataset
    print(
        f"note: this is {dataset.benchmark}. For the paper's models and settings, run "
        f"`trident data fetch {dataset.benchmark} --from {dataset_spec}`, and pass "
        f"--dataset {dataset.benchmark}.",
        file=sys.stderr,
    )
    has_preset = dataset.benchmark == get_benchmark_name(dataset_spec)
    return dataset if has_preset else replace(dataset, benchmark=None)
