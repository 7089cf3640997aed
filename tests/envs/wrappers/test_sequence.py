import pytest
import torch
from toy_envs import Corridor

from rollhouse.envs.classic.cartpole import CartPole
from rollhouse.envs.wrappers import TaskSequence, wrap
from rollhouse.errors import InputError
from rollhouse.methods.forgetting.wrappers import Design

SPECS = ["task-sequence:tasks=3,size=12", "select-task:2"]


def test_each_task_shows_the_same_episode_through_its_own_map():
    env, plain = TaskSequence(CartPole(4), tasks=3, size=12), CartPole(4).reset(seed=1).obs
    views = []
    for task in range(3):
        env.select_task(task)
        views.append(env.reset(seed=1).obs)
        torch.testing.assert_close(views[-1] @ views[-1].T, plain @ plain.T)
    assert not torch.allclose(views[0], views[1]) and not torch.allclose(views[1], views[2])
    assert torch.equal(wrap(CartPole(4), SPECS).reset(seed=1).obs, views[2])
    assert torch.equal(wrap(CartPole(4), ["task-sequence"]).reset(seed=1).obs, plain)


@pytest.mark.parametrize("changed", [0, 4, 10])
def test_the_dial_sets_how_many_dimensions_change(changed):
    rotated, permuted = (Design(dissimilarity=changed / 10, mode=m).maps(10, range(50)) for m in ("rotate", "permute"))
    assert torch.linalg.matrix_rank(rotated[:, 1] - rotated[:, 0], atol=1e-9).max() == changed
    assert (permuted[:, 1].diagonal(dim1=1, dim2=2) == 0).sum(1).max() == changed
    assert (permuted[:, 1].sum(1) == 1).all() and (permuted[:, 1].sum(2) == 1).all()


@pytest.mark.parametrize(
    ("make", "specs", "cause"),
    [
        (Corridor, ["task-sequence"], "a Box of floats"),
        (CartPole, ["task-sequence:size=3"], "at least the observation's 4"),
        (CartPole, ["task-sequence:disimilarity=1"], "did you mean 'dissimilarity'"),
        (CartPole, ["task-sequence:dissimilarity=nan"], "a finite number"),
        (CartPole, ["task-sequence:tasks=two"], "whole number, not 'two'"),
        (CartPole, ["task-sequence:tasks=0"], "at least 1"),
        (CartPole, ["task-sequence:mode=rotat"], "one of rotate, permute"),
        (CartPole, ["task-sequence", "select-task:2"], "tasks 0 to 1"),
        (CartPole, ["select-task:0"], "needs an env with a sequence"),
    ],
)
def test_a_mistake_is_named(make, specs, cause):
    with pytest.raises(InputError, match=cause):
        wrap(make(), specs)
