import pytest
from quick_runs import STRIDE, settings_of, train

import rollhouse


def test_the_progress_line_shows_the_cost_against_its_limit(tmp_path, capsys):
    with pytest.warns(UserWarning, match=r"ended at a mean cost of [\d.]+, above its limit of 0"):
        rollhouse.train(
            "ppo-lag", out=tmp_path, **settings_of("ppo-lag", cost_limit=0, eval_episodes=0, steps=20 * STRIDE)
        )
    assert "(limit 0)" in capsys.readouterr().err


def test_episodes_that_an_expert_drove_in_are_not_the_training_curve(tmp_path):
    names = {name for row in train("bc", tmp_path).metrics() for name in row}
    assert "mixed/return" in names and not any(name.startswith("train/") for name in names)
