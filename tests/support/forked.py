"""Running a script in a process of its own, without importing the large libraries again each time."""

import multiprocessing
import os
import runpy
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "numba", "scipy.stats", "transformers.modeling_utils"])


def run_script(script):
    """In the script's folder. Returns its exit status, and what it printed."""
    log = script.with_suffix(".log")
    process = _CONTEXT.Process(target=_run, args=(script, log, dict(os.environ)))
    process.start()
    process.join()
    return process.exitcode, log.read_text(errors="replace")


def _run(script, log, environment):
    output = os.open(log, os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.chdir(script.parent)
    os.environ.update(environment)
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")
