import made_up_runs as made_up
import pytest
from scipy import stats

from rollhouse.runs.report.content import Group, Record
from rollhouse.runs.report.tables import overview


def success(*successes):
    records = [Record(f"seed-{seed}", {}, [], made_up.summary(count, 20)) for seed, count in enumerate(successes)]
    return overview(Group("runs", records)).scores.success


@pytest.mark.parametrize("count", [0, 20])
def test_seeds_whose_episodes_all_agree_get_one_seeds_wilson_interval(count):
    found = success(count, count, count)
    assert found.value == count / 20
    assert found.interval == pytest.approx(tuple(stats.binomtest(count, 20).proportion_ci(method="wilson")))


def test_seeds_that_differ_keep_the_bootstrap():
    assert success(0, 20).interval == (0, 1)
    assert success(18, 20).interval == (0.9, 1)
