import math

import pytest
import torch

import rollhouse
from rollhouse.api.evaluation import prepare
from rollhouse.envs.wrappers import wrap
from rollhouse.errors import InputError
from rollhouse.llm_bridges.goals import GoalAdapter, collapsed, connection_loss, corrupted, gap_diagnostics
from rollhouse.llm_bridges.table import decode_rows
from rollhouse.training.evaluator import EpisodeCallback, run_episodes

TEXTS = torch.tensor([[0.8, 0, 0.6], [-0.8, 0, 0.6]])
PICTURES = TEXTS * torch.tensor([1, 1, -1])
ENV = "LangRearrange-v0"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    from rollhouse.envs.rearrange import save_tasks
    from rollhouse.envs.rearrange.tasks.families import arranged, on
    from rollhouse.envs.rearrange.tasks.task import Task

    goals = [(thing, place) for thing in ("banana", "ball") for place in ("sofa", "fridge")]
    scene = (("banana", "sink"), ("ball", "sink"))
    listed = [Task(f"{g}", "mine", "A {} for the {}.".format(*g), scene, arranged(on(*g)), apartment=1) for g in goals]
    save_tasks(listed, path := tmp_path_factory.mktemp("c3") / "tasks.jsonl")
    return {"tasks": str(path), "rgb": False, "resolution": 32}


@pytest.fixture(scope="module")
def adapter(tasks, tmp_path_factory):
    sizes = {"episodes": 64, "steps": 1024, "num_envs": 32, "rollout_steps": 16, "minibatch_size": 16}
    return rollhouse.fit("c3", ENV, env_kwargs=tasks, out=tmp_path_factory.mktemp("c3") / "fit", **sizes).path


def test_collapsing_closes_the_gap_for_a_classifier_of_texts():
    assert gap_diagnostics(TEXTS, PICTURES) == pytest.approx({"length": 1.2, "constancy": 1, "slant": 0})
    assert (TEXTS * PICTURES).sum(1).tolist() == pytest.approx([0.28, 0.28])

    def right(texts, pictures):
        return [
            ((v[:, 0] + 2 * (v[:, 2] - texts[:, 2].mean())).sign() == torch.tensor([1, -1])).sum()
            for v in (texts, pictures)
        ]

    both = [collapsed(vectors, vectors.mean(0)) for vectors in (TEXTS, PICTURES)]
    assert all(torch.allclose(vectors, torch.tensor([[1.0, 0, 0], [-1, 0, 0]])) for vectors in both)
    assert (right(TEXTS, PICTURES), right(*both)) == ([2, 1], [2, 2])


def test_the_noise_is_a_deviation_for_each_coordinate():
    clean = torch.eye(512)[0].expand(400, -1)
    cosine = corrupted(clean, 0.1265, torch.arange(400))[:, 0].mean().item()
    assert cosine == pytest.approx(1 / math.hypot(1, 2.86), abs=0.01)


def test_equal_captions_are_positives():
    vectors = torch.eye(2)[[0, 0, 1]]
    assert connection_loss(vectors, vectors, torch.tensor([0, 0, 1]), 0.01).item() == pytest.approx(2 / 3 * math.log(2))


def test_the_goal_picture_shows_the_goal_and_nothing_else(tasks):
    env = rollhouse.make(ENV, 4, "cpu", **tasks | {"goal_picture": True, "rgb": True})
    picture = env.reset(seed=0, task=torch.arange(4)).obs["goal_picture"].clone()
    assert len(picture.unique(dim=0)) == 4
    env.autoreset, solved = False, torch.zeros(4, dtype=torch.bool)
    while not solved.all():
        step = env.step(env.expert_action(), ~solved)
        solved |= step.success
    assert torch.equal(step.obs["goal_picture"], picture)
    assert (
        (step.obs["rgb"] != picture).any(-1).float().mean((1, 2)) < 0.06
    ).all()  # the object may lie in another slot
    rollhouse.check(rollhouse.make(ENV, 2, "cpu", max_episode_steps=3, goal_picture=True, **tasks))
    with pytest.raises(InputError, match="one receptacle"):
        rollhouse.make(ENV, split="new_scenes", goal_picture=True)


def test_a_picture_lands_nearest_to_its_own_words(tasks, adapter):
    obs = rollhouse.make(ENV, 4, "cpu", goal_picture=True, **tasks).reset(seed=0, task=torch.arange(4)).obs
    loaded = GoalAdapter.load(adapter)
    cosines = loaded.from_pictures(obs["goal_picture"].numpy()) @ loaded.from_text(decode_rows(obs["instruction"])).T
    assert cosines.argmax(1).tolist() == [0, 1, 2, 3]
    with pytest.raises(InputError, match="shape"):
        loaded.from_pictures(obs["goal_picture"][0])


def test_noise_is_fresh_in_training_and_absent_from_evaluation(tasks, adapter, tmp_path):
    env = wrap(rollhouse.make(ENV, 2, "cpu", max_episode_steps=3, **tasks), [f"c3:{adapter}"])
    rollhouse.check(env)
    assert not torch.equal(env.reset(seed=0).obs["goal"], env.step(torch.zeros(2, dtype=torch.int64)).obs["goal"])

    class Goals(EpisodeCallback):
        def stepped(self, rows, actions, step):
            seen.append(step.obs["goal"])

    quick = {"vision": "", "steps": 32, "num_envs": 4, "rollout_steps": 8, "updates": 1, "eval_episodes": 0}
    run = rollhouse.train("bc", ENV, env_kwargs=tasks, wrap=[f"c3:{adapter}"], out=tmp_path / "bc", **quick)
    seen = []
    with prepare(run.path, env_kwargs={"goal_picture": True, "max_episode_steps": 3}, episodes=1) as setup:
        run_episodes(setup.env, setup.policy, 1, callbacks=[Goals()])
    assert len(seen) == 3 and torch.equal(seen[0], seen[-1])
    for spec, message in {f"c3:{adapter},noise=x": "be a number", f"c3:{run.path}": "is a run of bc"}.items():
        with pytest.raises(InputError, match=message):
            wrap(env.unwrapped, [spec])
