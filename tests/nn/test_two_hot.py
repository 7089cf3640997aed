import pytest
import torch

from rollhouse.nn.two_hot import TwoHot, signed_root, signed_square, symexp


def test_one_falls_between_two_of_dreamers_bins():
    lower, upper_weight = TwoHot(255, 20).encode(torch.tensor(1.0))
    assert (lower.item(), upper_weight.item()) == (131, pytest.approx(0.4015, abs=1e-4))


def test_muzeros_scale_and_its_inverse():
    assert signed_root(torch.tensor([3.0, 20.0])).tolist() == pytest.approx([1.003, 3.6026], abs=1e-4)
    assert signed_square(torch.tensor(5.0)).item() == pytest.approx(34.586, abs=1e-3)
    values = torch.tensor([-30, -1e-4, 0, 0.5])
    torch.testing.assert_close(signed_square(signed_root(values)), values, atol=2e-7, rtol=1e-5)


@pytest.mark.parametrize(("value", "decoded"), [(-7.3, -7.3), (0, 0), (0.04, 0.04), (1e9, 147.413)])
def test_the_target_of_the_loss_decodes_to_the_value_or_the_last_bin(value, decoded):
    scalars, logits = TwoHot(21, 5), torch.zeros(21, requires_grad=True)
    target = 1 / 21 - torch.autograd.grad(scalars.loss(logits, torch.tensor(float(value))), logits)[0]
    assert scalars.decode(target.clamp(min=0).log()).item() == pytest.approx(decoded, abs=2e-3)


def test_symexp_has_a_slope_at_zero():
    zero = torch.zeros((), requires_grad=True)
    assert torch.autograd.grad(symexp(zero), zero)[0] == 1
