"""`rollhouse data prune`."""

import os
from collections import Counter
from json import dumps
from typing import Annotated

import tyro

from rollhouse.errors import InputError
from rollhouse.terminal import print_table, printable

SHOWN = 10


def prune(
    source: str,
    /,
    out: Annotated[str, tyro.conf.arg(metavar="ID")],
    keep: float = 0.25,
    keys: tuple[str, ...] = (),
    keep_failures: bool = False,
    duplicate_cosine: float = 1.0,
    clusters: int | None = None,
    neighbours: int = 20,
    temperature: float = 0.1,
    text_model: str | None = None,
    image_model: str | None = None,
    seed: int = 0,
    json: bool = False,
) -> None:
    """Keep a share of a dataset's episodes: more from complex concepts, and the least typical of each.

    Args:
        source: A Minari dataset's id, or Motif's file of captions.
        out: The id of the new dataset, or the new file.
        keep: The share to keep.
        keys: The observations that describe an episode, and "actions"; by default, the texts and images if any.
        keep_failures: Also choose among episodes that ended without success.
        duplicate_cosine: First drop all but one of episodes that are more alike than this; 1 drops none.
        clusters: By default, the square root of the number kept.
        neighbours: How many of the nearest clusters a cluster is compared with.
        temperature: A lower one favours complex clusters more.
        text_model: By default, all-MiniLM-L6-v2.
        image_model: By default, dinov2-small.
        seed: Seeds the clustering.
        json: Print one JSON object.
    """
    import torch

    from rollhouse.data.dataset import read_dataset
    from rollhouse.data.pruning import deduplicate, density_prune
    from rollhouse.data.writer import copy_episodes, free_dataset_path
    from rollhouse.llm_bridges.encoders import PICTURE_MODEL, SENTENCE_MODEL, sentence_encoder
    from rollhouse.llm_bridges.episodes import embed_episodes
    from rollhouse.llm_bridges.preferences import CaptionCounts
    from rollhouse.llm_bridges.stored import require_new

    if not 0 < keep <= 1 or not 0 < duplicate_cosine <= 1 or seed < 0:
        raise InputError("--keep and --duplicate-cosine must be above 0 and up to 1, and --seed at least 0")
    text_model, image_model = text_model or SENTENCE_MODEL, image_model or PICTURE_MODEL
    if are_captions := os.path.isfile(source):
        require_new(out)
        captions = CaptionCounts.load(source)
        vectors = sentence_encoder(text_model).embed([*captions.counts], visible=True)
        failed = torch.zeros(len(vectors), dtype=torch.bool)
    else:
        free_dataset_path(out)
        if not len(dataset := read_dataset(source)):
            raise InputError(f"the dataset {source} has no episodes")
        vectors, failed = embed_episodes(dataset, keys, text_model, image_model, visible=True)
    budget, left = max(1, round(keep * len(vectors))), (~failed | keep_failures).nonzero()[:, 0]
    clusters, failures = round(budget**0.5) if clusters is None else clusters, len(vectors) - len(left)
    if duplicate_cosine < 1 and len(left):
        left = left[deduplicate(vectors[left], duplicate_cosine, clusters=max(1, clusters), seed=seed)]
    counts = {"total": len(vectors), "failures": failures, "duplicates": len(vectors) - failures - len(left)}
    if len(left) < budget:
        cause = "{failures:,} failed (see --keep-failures) and {duplicates:,} are duplicates".format(**counts)
        raise InputError(f"{budget:,} of {len(vectors):,} can't be kept, as {cause}")
    found = density_prune(
        vectors[left], budget, clusters=clusters, neighbours=neighbours, temperature=temperature, seed=seed
    )
    kept = left[found.kept].tolist()
    if are_captions:
        items = [*captions.counts.items()]
        CaptionCounts(Counter(dict(items[index] for index in kept)), captions.about).save(out)
    else:
        copy_episodes(dataset, kept, out)

    columns = {name: getattr(found, name).tolist() for name in ("sizes", "complexity", "shares", "quotas")}
    if json:
        print(dumps(counts | {"kept": kept, "clusters": columns}))
        return
    ranked = sorted(zip(*columns.values(), strict=True), key=lambda row: -row[1])
    rows = [[f"{size:,}", f"{value:.4f}", f"{share:.1%}", f"{quota:,}"] for size, value, share, quota in ranked]
    rows = rows if len(rows) <= SHOWN else [*rows[: SHOWN // 2], ["...", "", "", ""], *rows[-SHOWN // 2 :]]
    print_table(["cluster size", "complexity", "share", "kept"], rows)
    dropped = "{failures:,} failures and {duplicates:,} duplicates went first".format(**counts)
    print(printable(f"\nkept {len(kept):,} of {len(vectors):,} in {out}; {dropped}"))


def main(argv: list[str]) -> None:
    tyro.extras.subcommand_cli_from_dict(
        {"prune": prune}, args=argv, prog="rollhouse data", config=(tyro.conf.FlagCreatePairsOff,)
    )
