from contextlib import closing

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from rollhouse.errors import InputError
from rollhouse.runs.directory import Run
from rollhouse.runs.metrics import MetricsLog


def log(path, start, values):
    with closing(MetricsLog(path, start)) as metrics:
        for step, value in values.items():
            metrics.write(step, 1.0, {"train/return": value})


def test_redone_steps_replace_the_lost_ones_in_both_formats(tmp_path):
    log(tmp_path, 0, {10: 1.0, 20: 2.0, 30: 3.0, 40: 4.0})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 50, "seco')
    assert len(Run(tmp_path).metrics()) == 4
    log(tmp_path, 20, {30: 5.0})

    expected = [(10, 1.0), (20, 2.0), (30, 5.0)]
    assert [(row["step"], row["train/return"]) for row in Run(tmp_path).metrics()] == expected
    events = EventAccumulator(str(tmp_path)).Reload().Tensors("train/return")
    assert [(event.step, float(make_ndarray(event.tensor_proto))) for event in events] == expected


def test_rows_that_are_redone_are_kept_aside(tmp_path):
    log(tmp_path, 0, {10: 1.0, 20: 2.0})
    before = (tmp_path / "metrics.jsonl").read_text()
    log(tmp_path, 0, {10: 3.0})
    assert (tmp_path / "metrics.superseded.jsonl").read_text() == before


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "version": 2}\n')
    with pytest.raises(InputError, match="format version 2"):
        Run(tmp_path).metrics()
