"""Training on the CPU as CUDA would: replayed from recordings, and eagerly."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import rollhouse
from rollhouse.engine.capture import Captured
from rollhouse.engine.tape import Tape


@contextmanager
def captured_pieces():
    """Gives a dict from each captured function's name to how often it was replayed."""
    replays, call, replay, running = {}, Captured.__call__, Tape.replay, []

    def counted_call(piece, *args, **static):
        running.append(piece.name)
        try:
            if len(running) == 1:
                replays.setdefault(piece.name, 0)
            return call(piece, *args, **static)
        finally:
            running.pop()

    def counted_replay(tape):
        replays[running[0]] += 1
        replay(tape)

    with mock.patch.object(Captured, "__call__", counted_call), mock.patch.object(Tape, "replay", counted_replay):
        yield replays


def everything_stored(run):
    checkpoint = run.checkpoints.read("step", with_states=True)
    return {"policy": checkpoint.policy, "raw": checkpoint.raw, "states": checkpoint.states}


def assert_rehearsal_equal(agent, env, resume_at=None, **settings):
    """Replayed, eager and resumed runs end with the same bits, and each captured function was replayed.

    The run is resumed after `resume_at` steps: by default half of them, and 0 for no resume, as an outside env
    begins new episodes there. Returns the replays of each function.
    """
    settings = {"eval_episodes": 0, "rehearse": True, "progress": False} | settings
    with tempfile.TemporaryDirectory() as folder:
        with captured_pieces() as replays:
            replayed = rollhouse.train(agent, env, out=Path(folder, "replayed"), **settings)
        assert replays and all(replays.values()), f"some functions were never replayed: {replays}"
        eager = rollhouse.train(agent, env, out=Path(folder, "eager"), **settings | {"compile": False})
        torch.testing.assert_close(
            everything_stored(replayed), everything_stored(eager), rtol=0, atol=0, equal_nan=True
        )
        for rows in zip(replayed.metrics(), eager.metrics(), strict=True):
            first, second = ({k: v for k, v in row.items() if "second" not in k and k != "time"} for row in rows)
            assert first == second
        if resume_at == 0:
            return replays
        # The schedules are those of the whole run.
        whole = {name: value for name, value in replayed.settings.items() if name.endswith("_steps")}
        early = settings | whole | {"steps": resume_at or settings["steps"] // 2}
        resumed = rollhouse.train(agent, env, out=Path(folder, "resumed"), **early)
        rollhouse.resume(resumed, settings["steps"], progress=False)
        torch.testing.assert_close(everything_stored(resumed), everything_stored(eager), rtol=0, atol=0, equal_nan=True)
    return replays
