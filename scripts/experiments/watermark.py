"""Instructions reworded by a small model with and without the mark, and five ways of telling which are which."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

from experiments.claims import Options, by_arm, claim, claims_table, gathered, markdown, result_of
from rollhouse.envs.rearrange import load_tasks
from rollhouse.envs.rearrange.evolving.elimination import rejection_reason
from rollhouse.envs.rearrange.evolving.rewriters import model_rewriter
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.llm_bridges.backends import open_backend
from rollhouse.llm_bridges.dissection import token_log_probs
from rollhouse.llm_bridges.encoders import sentence_encoder
from rollhouse.llm_bridges.pretrained import load_pretrained, load_tokenizer
from rollhouse.llm_bridges.watermark import Watermark

WRITER, SCORER = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEXTS, POOLS, SIZES, BLOCK, REPLACED, PERTURBED = 72, 100, (1, 5, 25), 8, 0.3, 0.15
KEYS, TEMPLATE_TEXTS, NOMINAL = 1000, 200, 0.01
EDITS = {"clean": "Clean", "replaced": "30% of words replaced", "paraphrased": "Paraphrased by the model"}
DETECTORS = {
    "z": "z",
    "window": "WinMax",
    "log_prob": "Log-probability",
    "perturbed": "Perturbation",
    "retrieval": "Retrieval",
}
RATE = "share (success), %"


def run(options: Options) -> dict[str, Any]:
    measures = {
        "detection": lambda _: by_arm([_seed(seed) for seed in options.seeds()]),
        "valid": lambda _: by_arm([_validity(seed) for seed in options.seeds()]),
        "false": _false_positives,
    }
    rows = gathered(options, measures)
    found, alarms = rows["detection"], rows["false"]

    def areas(case: str, detector: str) -> list[float]:
        return [seed[detector] for seed in found[case]]

    parts = []
    for size in (SIZES[-1], SIZES[0]):
        for edit, label in EDITS.items():
            z, rival = (areas(f"{edit} {size}", name) for name in ("z", "log_prob"))
            parts.append(claim(f"z on pools of {size}: {label.lower()}", "AUC", z, None, {"log-probability": rival}))
    parts.append(claim("WinMax on a block", "AUC", areas("block", "window"), None, {"z": areas("block", "z")}))
    outcomes = [int(key < alarms["the verdict"]) for key in range(KEYS)]
    parts.append(claim("False positives on templates", "share of keys", outcomes, NOMINAL, None, False))
    parts += [claim(f"Rewordings that pass the checks, {name}", RATE, own) for name, own in rows["valid"].items()]
    return result_of(parts, rows)


def _rewritten(texts: Sequence[str], seed: int, watermark: Watermark | None = None) -> Sequence[str]:
    with open_backend(WRITER, temperature=1.0, top_p=0.9, seed=seed, watermark=watermark) as backend:
        return model_rewriter(backend)(texts)


def _halves(seed: int, draw: Random) -> dict[str, list[tuple[Task, str]]]:
    """Each task with its rewording, which is empty where the reply was cut."""
    tasks, halves = draw.sample(load_tasks("train", 2 * TEXTS, seed), 2 * TEXTS), {}
    for name, own, mark in (("marked", tasks[:TEXTS], _mark(seed)), ("unmarked", tasks[TEXTS:], None)):
        halves[name] = list(zip(own, _rewritten([task.instruction for task in own], seed, mark), strict=True))
    return halves


def _mark(seed: int) -> Watermark:
    return Watermark(f"experiment {seed}")


def _validity(seed: int) -> dict[str, float]:
    return {
        name: fmean(rejection_reason(task, text, task.instruction) is None for task, text in own)
        for name, own in _halves(seed, Random(seed)).items()
    }


def _seed(seed: int) -> dict[str, Any]:
    mark, draw, tokenizer, row = _mark(seed), Random(seed), load_tokenizer(WRITER), {}
    marked, unmarked = ([text or task.instruction for task, text in own] for own in _halves(seed, draw).values())
    vocabulary = [word for text in unmarked for word in text.split()]

    def replaced(texts: Sequence[str], share: float) -> list[str]:
        return [" ".join(draw.choice(vocabulary) if draw.random() < share else w for w in t.split()) for t in texts]

    cases = {
        "clean": (marked, unmarked),
        "replaced": (replaced(marked, REPLACED), replaced(unmarked, REPLACED)),
        "paraphrased": ([new or old for new, old in zip(_rewritten(marked, seed), marked, strict=True)], unmarked),
    }
    texts = [*dict.fromkeys(text for case in cases.values() for side in case for text in side)]
    fluency, after = _mean_log_probs([texts, replaced(texts, PERTURBED)])
    closest = (sentence_encoder().embed(texts) @ sentence_encoder().embed(marked).T).amax(1).numpy()
    by_text = {"log_prob": -fluency, "perturbed": after - fluency, "retrieval": closest}
    place = {text: index for index, text in enumerate(texts)}

    def scores(pool: Sequence[str]) -> dict[str, float]:
        found, rows = mark.detect(pool, tokenizer), [place[text] for text in pool]
        return {"z": found.z, "window": found.window_z} | {name: own[rows].mean() for name, own in by_text.items()}

    def areas(positive: Callable[[], list[str]], negative: Callable[[], list[str]]) -> dict[str, float]:
        high, low = (by_arm([scores(pool()) for _ in range(POOLS)]) for pool in (positive, negative))
        return {name: float(mannwhitneyu(high[name], low[name]).statistic / POOLS**2) for name in DETECTORS}

    def with_block() -> list[str]:
        around, start = draw.sample(unmarked, TEXTS - BLOCK), draw.randrange(TEXTS - BLOCK)
        return [*around[:start], *draw.sample(marked, BLOCK), *around[start:]]

    for edit, (high, low) in cases.items():
        for size in SIZES:
            row[f"{edit} {size}"] = areas(lambda: draw.sample(high, size), lambda: draw.sample(low, size))  # noqa: B023
    row["block"] = _block_areas(with_block, unmarked, mark, tokenizer, seed)
    return row | {"z of all": mark.detect(marked, tokenizer).z}


def _block_areas(
    with_block: Callable[[], list[str]], unmarked: list[str], mark: Watermark, tokenizer: Any, seed: int
) -> dict[str, float]:
    """One key gives the unmarked file one z, so the negatives are that file under other keys."""
    high = [mark.detect(with_block(), tokenizer) for _ in range(POOLS)]
    low = [Watermark(f"other {seed} {n}").detect(unmarked, tokenizer) for n in range(POOLS)]
    fields = {"z": "z", "window": "window_z"}
    return {
        name: float(mannwhitneyu(*([getattr(one, field) for one in side] for side in (high, low))).statistic / POOLS**2)
        for name, field in fields.items()
    }


def _mean_log_probs(sets: Sequence[Sequence[str]]) -> list[Any]:
    model, tokenizer = load_pretrained("AutoModelForCausalLM", SCORER), load_tokenizer(SCORER)
    rows = [[[tokenizer.bos_token_id, *row] for row in tokenizer([*texts])["input_ids"]] for texts in sets]
    return [token_log_probs(model, own).sum(1) / np.array([len(row) - 1 for row in own]) for own in rows]


def _false_positives(options: Options) -> dict[str, int]:
    tokenizer = load_tokenizer(WRITER)
    texts = [task.instruction for task in load_tasks("train", TEMPLATE_TEXTS, options.seed)]
    found = [Watermark(f"unused {options.seed} {n}").detect(texts, tokenizer) for n in range(KEYS)]
    return {"the verdict": sum(one.verdict(NOMINAL) == "marked" for one in found)}


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    found = result["rows"]["detection"]
    cases = {f"{edit} {size}": f"{label}, {size}" for edit, label in EDITS.items() for size in SIZES}
    lines = [
        [
            label,
            *(
                f"{fmean(seed[name] for seed in found[case]):.2f}" if name in found[case][0] else ""
                for name in DETECTORS
            ),
        ]
        for case, label in (cases | {"block": f"{BLOCK} in a row, among {TEXTS}"}).items()
    ]
    return {"claims": claims_table(result), "areas": markdown(["Instructions", *DETECTORS.values()], lines)}
