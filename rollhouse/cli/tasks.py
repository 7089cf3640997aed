"""`rollhouse tasks`: evolving LangRearrange's task files, and marking and detecting generated text."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from json import dumps
from typing import TYPE_CHECKING, Any, Literal

from rollhouse.cli import arguments
from rollhouse.cli.arguments import Json, NewFile, json_object, passes_on
from rollhouse.cli.audit import audit
from rollhouse.errors import InputError
from rollhouse.runs.progress import waiting
from rollhouse.stored import require_new
from rollhouse.terminal import print_table, printable
from rollhouse.text_files import MAX_FILE_BYTES, read_text

if TYPE_CHECKING:
    from rollhouse.llm_bridges.backends import Backend
    from rollhouse.llm_bridges.watermark import Watermark

KEY_VARIABLE = "ROLLHOUSE_WATERMARK_KEY"
GROWTH_BYTES = 600  # what longer words, a larger goal and a demonstration add to a line
_WATERMARK = "rollhouse.llm_bridges.watermark:Watermark"


def evolve(
    tasks: str,
    /,
    out: NewFile,
    rounds: int = 4,
    limit: int | None = None,
    operators: tuple[str, ...] = (),
    model: str = "",
    model_kwargs: Json = "{}",
    watermark: bool = False,
    seed: int = 0,
) -> None:
    """Grow a task file with harder and more varied tasks (Evol-Instruct). The originals are kept.

    Args:
        tasks: A task file, or a shipped split such as train.
        out: The new task file.
        rounds: Rounds of evolution. Each adds up to one task for each original.
        limit: Start from a random sample of this many tasks.
        operators: Any of constraint, deepen, specific, reasoning, input, breadth and paraphrase; by default, all but
            the last.
        model: A language model that paraphrases the generated instructions: a name or folder, or a server's model.
        model_kwargs: The options of its back end, such as {"url": ...}.
        watermark: Watermark the local model's text with the key in ROLLHOUSE_WATERMARK_KEY.
        seed: The random seed of the operators, the wording and the model's sampling.
    """
    options = json_object(model_kwargs, "--model-kwargs")
    from rollhouse.envs.rearrange import evolve_tasks, load_tasks, save_tasks
    from rollhouse.envs.rearrange.evolving.operators import OPERATORS
    from rollhouse.envs.rearrange.tasks.files import MAX_TASKS

    require_new(out)
    if not model and (watermark or options):
        raise InputError("--watermark and --model-kwargs need a --model")
    mark = _watermark() if watermark else None
    with waiting("reading the tasks"):
        first = load_tasks(tasks, limit, seed)
    size = sum(len(dumps(task.record())) + GROWTH_BYTES for task in first)
    if len(first) * (rounds + 1) > MAX_TASKS or size * (rounds + 1) > MAX_FILE_BYTES:
        raise InputError(f"{len(first):,} tasks could grow past the limits of a task file; give a smaller --limit")
    with _writer(model, options, seed, mark) as backend, waiting("evolving", backend is None):
        evolved = evolve_tasks(first, rounds, rewriter=backend, operators=operators or tuple(OPERATORS), seed=seed)
    save_tasks(evolved.tasks, out)
    _print_outcomes(evolved.outcomes)
    print(printable(f"\nwrote {len(evolved.tasks):,} tasks to {out}; {len(evolved.tasks) - len(first):,} are new"))


@passes_on(_WATERMARK)
def mark(source: str, /, model: str, out: NewFile, model_kwargs: Json = "{}", seed: int = 0, **terms: Any) -> None:
    """Paraphrase instructions or captions, watermarked with the key in ROLLHOUSE_WATERMARK_KEY. Failures stay as is.

    Args:
        source: A task file, or Motif's file of captions.
        model: A local language model's name or folder.
        out: The new file, of the same kind.
        model_kwargs: The options of its back end.
        scheme: The hashing scheme that seeds the green list: self, left, sum, min or skip.
        gamma: The fraction of the vocabulary in the green list.
        delta: The bias added to green tokens' logits.
        seed: The random seed of the sampling.
    """
    options = json_object(model_kwargs, "--model-kwargs")
    from rollhouse.envs.rearrange import load_tasks, reword_tasks, save_tasks
    from rollhouse.envs.rearrange.evolving.rewriters import LEAKED, model_rewriter
    from rollhouse.llm_bridges.preferences import CaptionCounts

    require_new(out)
    watermark = _watermark(**terms)
    read = CaptionCounts.load(source) if _kind(source) == "captions" else load_tasks(source)
    with _writer(model, options, seed, watermark) as backend:
        if backend is None:
            raise InputError("--model needs the name or folder of a local model")
        if isinstance(read, CaptionCounts):
            counts: Counter[str] = Counter()
            for (old, count), new in zip(read.counts.items(), model_rewriter(backend)([*read.counts]), strict=True):
                counts[new if old and new and not LEAKED.search(new) else old] += count
            CaptionCounts(counts, read.about).save(out)
            texts = [*counts]
        else:
            reworded = reword_tasks(read, backend)
            save_tasks(reworded.tasks, out)
            _print_outcomes(reworded.outcomes)
            texts = [task.instruction for task in reworded.tasks]
    found = watermark.detect(texts, model)
    print(printable(f"wrote {len(texts):,} texts to {out}: z is {found.z:.1f}, and the verdict is: {found.verdict()}"))


@passes_on(_WATERMARK, "rollhouse.llm_bridges.watermark:Detection.verdict")
def detect(source: str, /, model: str, json: bool = False, **terms: Any) -> None:
    """Test a file for the watermark of the key in ROLLHOUSE_WATERMARK_KEY.

    Args:
        source: A task file, a shipped split, Motif's file of captions, or plain text with one item to a line.
        model: The model that may have written it. Only its tokenizer is loaded.
        scheme: The hashing scheme that `tasks mark` used.
        gamma: The green list's fraction that `tasks mark` used.
        false_positive_rate: The highest probability of the verdict "marked" for text without the watermark.
    """
    from rollhouse.envs.rearrange import load_tasks
    from rollhouse.llm_bridges.preferences import CaptionCounts

    false_positive_rate = terms.pop("false_positive_rate")
    watermark, kind = _watermark(**terms), _kind(source)
    if not 0 < false_positive_rate < 1:
        raise InputError(f"--false-positive-rate must lie between 0 and 1, not {false_positive_rate}")
    if kind == "tasks":
        texts = [task.instruction for task in load_tasks(source)]
    elif kind == "captions":
        texts = [*CaptionCounts.load(source).counts]
    else:
        texts = [line.strip() for line in read_text(source, "file").split("\n") if line.strip()]
    found = watermark.detect(texts, model)
    verdict, (start, end) = found.verdict(false_positive_rate), found.window
    if json:
        print(dumps(dataclasses.asdict(found) | {"verdict": verdict}))
        return
    green = f"{found.green:,} of {found.tokens:,} distinct tokens green"
    print(f"whole file: {green}, z {found.z:.1f}, p {found.p_value:.2g}")
    print(f"greenest stretch: texts {start + 1:,} to {end:,}, z {found.window_z:.1f}, p ≤ {found.window_p_value:.2g}")
    print(f"verdict: {verdict}")


def _kind(source: str) -> Literal["tasks", "captions", "text"]:
    if not os.path.isfile(source):
        return "tasks"
    # By a key anywhere, so that JSON in another layout is refused by its reader, and never scored as prose.
    text = read_text(source, "file")
    if key := re.search(r'"(instruction|caption)"\s*:', text):
        return "tasks" if key[1] == "instruction" else "captions"
    return "tasks" if re.match(r'[\s[]*{\s*"', text) else "text"


def _watermark(**terms: Any) -> "Watermark":
    from rollhouse.llm_bridges.watermark import Watermark

    if not (key := os.environ.get(KEY_VARIABLE, "")):
        raise InputError(f"put the watermark's key in the environment variable {KEY_VARIABLE}")
    return Watermark(key, **terms)


@contextmanager
def _writer(model: str, options: dict[str, Any], seed: int, mark: "Watermark | None") -> Iterator["Backend | None"]:
    """The model, sampling as Evol-Instruct does unless the options say otherwise."""
    from rollhouse.llm_bridges.backends import open_backend

    if not model:
        yield None
        return
    sampling = {"temperature": 1.0, "top_p": 0.9, "seed": seed}
    if options.get("url") and mark:
        raise InputError("a server gives no access to each token's logits, so only a local model can mark its text")
    defaults: dict[str, Any] = {"body": sampling} if options.get("url") else sampling | {"watermark": mark}
    with open_backend(model, **defaults | options) as backend:
        backend.show_progress = True
        yield backend


def _print_outcomes(outcomes: dict[str, Counter[str]]) -> None:
    reasons = list(dict.fromkeys(["kept", *(reason for counts in outcomes.values() for reason in counts)]))
    print_table(["operator", *reasons], [[name, *(f"{own[r]:,}" for r in reasons)] for name, own in outcomes.items()])


def main(argv: list[str]) -> None:
    """Run the subcommand that `argv` names."""
    arguments.run_one_of("tasks", {"evolve": evolve, "audit": audit, "mark": mark, "detect": detect}, argv)
