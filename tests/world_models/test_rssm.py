import numpy as np
import pytest
import torch
from gymnasium import spaces
from known_envs import Toll
from learners import learn, learner
from torch import distributions

import rollhouse
from rollhouse.cli import main
from rollhouse.engine import random
from rollhouse.engine.execution import Execution, executing
from rollhouse.errors import InputError
from rollhouse.methods.rssm.fit import RSSMFitter
from rollhouse.world_models.latents import CategoricalLatent, GaussianLatent
from rollhouse.world_models.rssm import mean_loss

QUICK = {"memory_size": 16, "latent_size": 4, "latent_classes": 0, "hidden_sizes": (16,), "bins": 21, "bin_limit": 3}
QUICK |= {"sequence_steps": 2, "minibatch_size": 32, "warmup_steps": 0, "updates": 8, "learning_rate": 0.01}
QUICK |= {"replay_size": 10_000}


class Lamp(Toll):
    """The lane that was taken shows in an image of an odd size, in a number and in a category."""

    def __init__(self, num_envs=1, device="cpu", seed=0):
        super().__init__(num_envs, device, seed, price=3)
        image = spaces.Box(0, 255, (17, 22, 3), np.uint8)
        self.observation_space = spaces.Dict(image=image, level=spaces.Box(0, 99, ()), lane=spaces.Discrete(2, start=5))

    def observe(self, state):
        lane = state["lane"]
        image = (lane * 200).to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 17, 22, 3)
        return {"image": image, "level": lane * 40 + 10, "lane": lane.long() + 5}


def test_the_cost_head_is_unbiased_for_rare_costs():
    log_mean = torch.tensor(0.4).log().requires_grad_()
    loss = mean_loss(log_mean, torch.tensor([4.0] + [0.0] * 9)).mean()
    assert torch.autograd.grad(loss, log_mean)[0].item() == pytest.approx(0, abs=1e-6)


def test_the_latents_draw_and_diverge_as_their_distributions_do():
    first, second = random.normal(torch.arange(2), 6)
    categorical, gaussian, keys = CategoricalLatent(2, 3), GaussianLatent(3), torch.arange(20_000)
    probs = [0.99 * logits.view(2, 3).softmax(-1) + 0.01 / 3 for logits in (first, second)]
    expected = distributions.kl_divergence(*map(distributions.Categorical, probs)).sum()
    torch.testing.assert_close(categorical.divergence(first, second), expected)
    drawn = categorical.draw(first.expand(20_000, -1), categorical.noise(keys))
    torch.testing.assert_close(drawn.mean(0), probs[0].flatten(), atol=0.015, rtol=0)
    normals = [distributions.Normal(p[:3], torch.nn.functional.softplus(p[3:]) + 0.1) for p in (first, second)]
    torch.testing.assert_close(gaussian.divergence(first, second), distributions.kl_divergence(*normals).sum())
    torch.testing.assert_close(gaussian.draw(first, gaussian.noise(keys)).std(0), normals[0].stddev, atol=0.03, rtol=0)


@pytest.mark.parametrize("images", [{"cnn_depth": 8}, {"cnn_depth": 0}, {"flat_images": True, "image_size": 8}])
def test_it_foresees_images_and_vectors_together(images):
    settings = {"minibatch_size": 8, "learning_rate": 5e-3, "image_weight": 0.1, "reward_weight": 5, "vector_weight": 5}
    agent, collector = learner(RSSMFitter, Lamp(16), **QUICK | settings | images)
    learn(agent, collector, 25)
    start = {key: values[None] for key, values in Lamp(1).reset().obs.items()}
    lanes = torch.tensor([1, 0, 1, 1, 0])
    future = agent.policy.model.predict(start, lanes.unsqueeze(1))
    assert future.obs["image"].shape == (5, 1, *((7, 8) if "image_size" in images else (17, 22)), 3)
    assert future.obs["lane"][:, 0].equal(lanes + 5)
    brightness = future.obs["image"].float().mean((2, 3, 4)) / 200
    for foreseen in (brightness, (future.obs["level"] - 10) / 40, future.reward, future.cost / 3):
        torch.testing.assert_close(foreseen[:, 0], lanes.float(), atol=0.35, rtol=0)
    assert (future.continuation > 0.9).all()  # a time limit is no end


@pytest.mark.parametrize("open_loop_steps", [0, 2])
def test_the_masked_loss_of_a_gpu_is_the_hosts(open_loop_steps):
    agent, collector = learner(RSSMFitter, Lamp(4), **QUICK | {"open_loop_steps": open_loop_steps, "updates": 1})
    learn(agent, collector, 3)
    model, key = agent.policy.model, torch.tensor(1)
    batch, found = agent.replay.sample(key, 6, 5), []
    assert batch["first"][1:].any()
    for rehearse in (False, True):
        with executing(Execution(rehearse=rehearse)):
            loss, states, metrics = model.loss(batch, key)
        found.append((states, metrics, torch.autograd.grad(loss, agent.model_optimizer.parameters)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_a_model_learns_a_datasets_costs(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = ["--env", "known_envs:Toll", "--env-kwargs", '{"price": 50}']
    assert main(["record", "random", *env, "--episodes", "8", "--out", "toll-v0"]) == 0
    agent, collector = learner(RSSMFitter, Toll(4, price=50), **QUICK, dataset="toll-v0")
    for update in range(12):
        agent.update(collector.empty(), update)
    assert "replay" not in {name.partition(".")[0] for name in agent.state_dict()}
    lanes = torch.tensor([[1], [0], [1]])
    torch.testing.assert_close(agent.policy.model.predict([[[0.0]]], lanes).cost, 50.0 * lanes, atol=15, rtol=0)


@pytest.mark.parametrize("source", ["env", "run", "dataset"])
def test_fit_load_predict_and_report(source, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, out = "rollhouse/Pendulum-v1", tmp_path / "model"
    flags = ["--env", env]
    if source == "run":
        settings = {"steps": 8, "num_envs": 2, "rollout_steps": 4, "eval_episodes": 0, "env_kwargs": {"g": 3}}
        flags = ["--run", str(rollhouse.train("ppo", env, out=tmp_path / "run", recurrent=True, **settings).path)]
    if source == "dataset":
        assert main(["record", "expert", "--env", env, "--episodes", "1", "--out", "test/swing-v0"]) == 0
        flags = ["--dataset", "test/swing-v0"]
    sizes = ["--steps", "256", "--warmup-steps", "0", "--sequence-steps", "4", "--updates", "2", "--optimizer", "adam"]
    assert main(["fit", "rssm", *flags, "--out", str(out), *sizes]) == 0
    run = rollhouse.resume(out, 384, progress=False)
    assert (run.settings["env"], run.settings["env_kwargs"].get("g") == 3) == (env, source == "run")
    assert run.metrics()[-1]["model/reward"] < run.metrics()[0]["model/reward"]

    model, seen, actions = rollhouse.load_model(out), np.zeros((2, 4, 3)), np.zeros((6, 4, 1))
    assert model.predict(seen, actions).obs.shape == (5, 4, 3)
    assert model.predict(seen, actions, seed=1).obs.equal(model.predict(seen, actions, seed=1).obs)
    assert not model.predict(seen, actions, seed=1).obs.equal(model.predict(seen, actions, seed=2).obs)
    for arguments, cause in [
        ((seen[..., :2], actions), r"should have \(steps, episodes, 3\)"),
        ((seen, actions[:1]), "at least 2"),
        ((seen * np.nan, actions), "not finite"),
    ]:
        with pytest.raises(InputError, match=cause):
            model.predict(*arguments)

    assert main(["report", str(out)]) == 0
    page = (out / "report.html").read_text()
    assert page.count('alt="Imagined and real"') == 3 and "could not" not in page


def test_a_policy_is_not_taken_for_a_model_nor_a_model_for_a_policy(tmp_path, capsys):
    with pytest.raises(InputError, match="holds no world model"):
        rollhouse.load_model("pretrained:mazero-3m")
    run = rollhouse.fit("rssm", "rollhouse/CartPole-v1", out=tmp_path, steps=1, progress=False)
    assert main(["eval", str(run.path)]) == 2
    assert "open it with rollhouse.load_model" in capsys.readouterr().err
    assert main(["fit", "rsm", "--env", "CartPole-v1"]) == 2
    assert "did you mean 'rssm'" in capsys.readouterr().err
