from rollhouse.runs.report.averaging import Steadiness, comparison
from rollhouse.runs.report.content import Group, Record
from rollhouse.runs.report.page import render


def record(raw, name="run"):
    rows = [
        {"step": step, "eval/return": 100, "eval/raw_return": value, "eval/loss": 1 / step, "eval/raw_loss": 2 / step}
        for step, value in enumerate(raw, 1)
    ]
    return Record(name, {"agent": "bc", "env": "rollhouse/Orbit-v0"}, rows)


def test_steadiness_is_over_the_later_evaluations():
    found = comparison(record([0, 90, 30, 60]))
    assert found.returns == {"Averaged": Steadiness(100, 0, 100, 3), "Raw": Steadiness(60, 30, 30, 3)}
    assert [(chart.metric, len(chart.lines)) for chart in found.charts] == [
        ("averaging/return", 2),
        ("averaging/loss", 2),
    ]


def test_the_page_shows_one_seed_so_that_swings_are_not_averaged_away():
    page = render([Group("runs", [record([0, 90, 30, 60], "first"), record([90, 0, 60, 30], "second")])])
    section = page.partition('<section id="averaging">')[2].partition("</section>")[0]
    assert "first" in section and "90 at 2" in section and "seeds" not in section


def test_a_run_without_an_average_has_no_such_section():
    assert 'id="averaging"' not in render([Group("run", [Record("run", {}, [{"step": 1, "eval/return": 1}])])])
