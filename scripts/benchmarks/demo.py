"""`make demo` on a GPU, twice: with whatever is cached, and then from a warm cache. All three of its commands count."""

import shlex
import subprocess
import tempfile
import time
from pathlib import Path

from experiments.playing import episodes_of, win_rate

from benchmarks._gpu import device_settings
from benchmarks.harness import Options, Results

ROOT = Path(__file__).resolve().parents[2]
TINY = ["--steps", "64", "--num-envs", "2", "--rollout-steps", "4", "--updates", "1", "--eval-episodes", "1"]


def run(options: Options) -> Results:
    results, device = Results(options), str(options.device)
    flags = ["--rehearse"] if device_settings(options)["rehearse"] else ["--device", device]
    variables = [f"FLAGS={shlex.join(flags + options.pick([], quick=TINY))}"]
    variables += options.pick([], quick=["SCORING_FLAGS=--episodes 2"])
    with tempfile.TemporaryDirectory() as folder:
        for name in options.pick(("first", "warm"), quick=("warm",)):
            start = time.perf_counter()
            subprocess.run(["make", "demo", f"DEMO_RUN={folder}/{name}", *variables], cwd=ROOT, check=True)
            results.record(name, [time.perf_counter() - start], "s")
        episodes = episodes_of(f"{folder}/warm", options.pick(100, 1), None, {"split": "new_scenes"}, device=device)
    results.record("success", [win_rate(episodes)], "of new_scenes")
    results.compare("warm", at_most=30)
    results.compare("success", at_least=0.5)
    return results
