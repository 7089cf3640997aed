import pytest
import torch

from rollhouse.engine.execution import Execution, executing
from rollhouse.nn.normalizer import Normalizer


@pytest.fixture(autouse=True, params=[False, True], ids=["host", "rehearsed"])
def path(request):
    torch.manual_seed(0)
    with executing(Execution(rehearse=request.param)):
        yield


@pytest.mark.parametrize("wild", [9999.0, -1e30])
@pytest.mark.parametrize(("rows", "batch", "count"), [(2048, 0, 16), (2048, 3, 16), (16, 0, 1), (16, 50, 16)])
def test_a_wild_reading_leaves_the_others_legible(wild, rows, batch, count):
    normalizer = Normalizer(2)
    for index in range(batch + 1):
        values = torch.randn(rows, 2) + 5
        values[:count, 0] = wild if index == batch else values[:count, 0]
        normalizer.update(values)
    assert normalizer.variance.isfinite().all()
    assert (normalizer(torch.tensor([6.0, 6.0])) - normalizer(torch.tensor([4.0, 4.0])) > 0.15).all()


def test_it_follows_a_lasting_change_of_scale():
    normalizer = Normalizer()
    for index in range(40):
        normalizer.update(torch.randn(256) * (1 if index < 10 else 1000))
    assert 500 < normalizer.variance.sqrt() < 1000


def test_rare_values_of_a_constant_feature_are_kept():
    normalizer, values = Normalizer(), torch.zeros(1000)
    values[:10] = 1000
    normalizer.update(torch.zeros(1000))
    normalizer.update(values)
    assert normalizer.mean == pytest.approx(5)
    normalizer = Normalizer()
    normalizer.update(values * 1e30)
    assert normalizer.variance.isfinite()


def test_masked_rows_do_not_count():
    values, mask = torch.randn(20, 30, 3), torch.rand(20, 30) < 0.5
    masked, plain = Normalizer(3), Normalizer(3)
    masked.update(values, mask & False)
    masked.update(values.where(mask.unsqueeze(-1), torch.nan), mask)
    plain.update(values[mask])
    torch.testing.assert_close(masked.state_dict(), plain.state_dict())
