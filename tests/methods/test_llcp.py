import json
import re

import pytest
import torch
from learners import learn, learner
from PIL import Image

import rollhouse
from rollhouse.agents.explaining import explain
from rollhouse.cli import main
from rollhouse.envs.roundabout import Roundabout
from rollhouse.errors import InputError
from rollhouse.methods.llcp import questions as words
from rollhouse.methods.llcp.fit import LLCPFitter
from rollhouse.methods.llcp.reasoning import CausalAnalysis
from rollhouse.world_models.tracks import COLUMNS, HARMFUL, MOTION, RADIUS, clearance

ENV, NAMES = "rollhouse/Roundabout-v0", Roundabout.object_names
SMALL = {"width": 32, "num_envs": 128, "steps": 10_240, "updates": 100, "learning_rate": 0.01, "progress": False}


class Chain:
    """a′ = a / 2 and b′ = b / 2 + 2a, in the first column. The agent stands at 3, and b reaches it from 1.5."""

    threshold = torch.tensor(0.5)

    def expected(self, tracks, present=None):
        agent, a, b = tracks[..., :MOTION].unbind(-2)
        return torch.stack([agent, a / 2, b / 2 + 2 * a * (1 if present is None else present[1])], -2)

    def anomaly_scores(self, residuals, tracks):
        return residuals.norm(dim=-1)


def test_the_cause_is_the_object_that_broke_its_rule_and_not_the_one_that_moved_most():
    tracks = torch.zeros(5, 3, COLUMNS)
    tracks[..., 0] = torch.tensor([[3.0] * 5, [0, 0, 1, 0.5, 0.25], [0, 0, 0, 2, 2]]).T
    tracks[:, 0, RADIUS], tracks[:, 2, HARMFUL] = 1.5, 1
    inquiry = CausalAnalysis(Chain(), tracks, violation=3)
    assert inquiry.residuals.nonzero().tolist() == [[1, 1, 0]]
    cause = inquiry.cause()
    assert (cause.object, cause.step, cause.score, cause.abnormal, inquiry.touched) == (1, 2, 1, True, 2)
    assert not cause.counterfactual.collides and not cause.counterfactual.tracks[:, 2, 0].any()
    assert inquiry.intervene(2, "kept its course").tracks.equal(tracks)
    assert [inquiry.intervene(2, "kept its course").collides, inquiry.intervene(1, "absent").collides] == [True, False]

    tracks[1:, 0, 1] = 1.1  # odder still, and of no consequence
    assert CausalAnalysis(Chain(), tracks, violation=3).cause().object == 1


def played(fault_rate):
    env = Roundabout(120, seed=5, fault_rate=fault_rate)
    env.autoreset = False
    tracks = torch.stack([env.reset().obs, *(env.step(env.expert_action()).obs for _ in range(40))], 1)
    return tracks, (clearance(tracks) < 0).flatten(1).any(1), env.state["fault"].norm(dim=-1).argmax(1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rollhouse.fit("llcp", ENV, run="expert", out=tmp_path_factory.mktemp("llcp"), **SMALL)


def test_it_names_injected_faults(run):
    model, (tracks, crashed, culprits) = rollhouse.load_model(run), played(1.0)
    cases = (crashed & ~played(0.0)[1]).nonzero()[:, 0].tolist()
    right = [explain(model, tracks[case], names=NAMES).cause == NAMES[culprits[case]] for case in cases]
    assert len(right) > 15 and sum(right) >= 0.85 * len(right)

    future = model.predict(tracks[None, :, 4], torch.zeros(3, 120, 2))
    real = tracks[:, 5:8].transpose(0, 1)
    assert (future.obs - real).norm() < 0.15 * (tracks[:, 4] - real).norm()
    for arguments, cause in [
        ((tracks[0, :, :, :4],), "tracks must be of"),
        ((tracks[~crashed][0],), "touches nothing harmful"),
        ((tracks[0], 99), "from 1 to 40"),
        ((tracks[0], 3, ["a"]), "1 names for 5"),
        ((tracks[0] * 0.5, 3), "column of kinds"),
    ]:
        with pytest.raises(InputError, match=cause):
            explain(model, *arguments)


def test_it_learns_from_whole_safe_episodes_alone():
    settings = {"run": "expert", "rollout_steps": 30, "updates": 0, "warmup_steps": 0, "replay_size": 32 * 100}
    agent, collector = learner(LLCPFitter, Roundabout(32, fault_rate=1.0), **settings)
    learn(agent, collector, 5)  # steps 50 to 149 are held, so only the episode from 80 to 119 is whole
    held = {name: values.roll(-50, 0) for name, values in agent.replay.fields.items()}
    used, safe = held["training"] | held["held_out"], ~held["costly"][30:70].any(0)
    assert 0 < safe.sum() < 32 and not (held["training"] & held["held_out"]).any()
    assert used[30:69].equal(safe.expand(39, -1)) and used.sum() == 39 * safe.sum()


@pytest.mark.parametrize(
    ("question", "meaning"),
    [
        ("What caused it?", None),
        ("why did they crash", None),
        ("Would it still happen without the bus?", (3, "absent")),
        ("Without the van, would they collide?", (1, "absent")),
        ("What if the taxi hadn't been there?", (4, "absent")),
        ("Would it happen if the robot had kept its course?", (0, "kept its course")),
        ("Had the BICYCLE not swerved?", (2, "kept its course")),
        ("Would it happen without the cab?", (4, "absent")),
        ("And if the bike had driven normally?", (2, "kept its course")),
    ],
)
def test_questions_are_read(question, meaning):
    assert words.parse(question, NAMES) == meaning


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ("Is it raining?", "can be one of"),
        ("without the robot?", "is the agent"),
        ("without hazard 30?", "cannot tell which"),
        ("without the hazard?", "cannot tell which"),
        ("without photosynthesis?", "cannot tell which"),
    ],
)
def test_a_question_that_is_unclear_is_refused(question, cause):
    with pytest.raises(InputError, match=cause):
        words.parse(question, ["the robot", "hazard 2", "hazard 3"])


def test_the_command_writes_words_and_pictures(run, tmp_path, capsys):
    flags = [str(run.path), "--env-kwargs", '{"fault_rate": 1}', "--episodes", "30", "--out", str(tmp_path)]
    assert main(["explain", *flags, "--limit", "2", "--ask", "Without the van?", "--json"]) == 0
    first, _ = json.loads(capsys.readouterr().out)["explanations"]
    assert f"{first['cause']} ".casefold() in first["text"].casefold() and "without the van" in first["answers"][0]
    assert Image.open(first["picture"]).size == (841, 420)
    assert main(["explain", *flags]) == 2
    assert "is in use" in capsys.readouterr().err
    assert main(["report", str(run.path), "--env-kwargs", '{"fault_rate": 1}']) == 0
    assert "kept its course" in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_a_policy_of_a_safe_task_gets_a_model_of_its_own(tmp_path, capsys, monkeypatch):
    preset = tmp_path / "cpu.toml"
    preset.write_text(
        "steps = 9600\nnum_envs = 32\nrollout_steps = 30\nupdates = 2\nwarmup_steps = 0\neval_episodes = 0"
    )
    env = {
        "env": "rollhouse/SafePointButton2-v0",
        "env_kwargs": {"max_episode_steps": 150},
        "wrap": ["action-repeat:5"],
    }
    policy = rollhouse.train("ppo", out=tmp_path / "run", steps=1, rollout_steps=2, eval_episodes=0, **env)
    monkeypatch.setattr("rollhouse.api.config.presets", lambda _: {"cpu": preset})
    monkeypatch.chdir(tmp_path)
    assert main(["explain", str(policy.path), "--limit", "1"]) == 0
    text = capsys.readouterr().out
    assert "The robot ran into" in text and not re.search(r"(hazard \d|button \d|goal) moved", text)
    assert (tmp_path / "explanations-1/model/config.toml").exists()


def test_a_dataset_of_tracks_serves_and_other_sources_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert main(["record", "expert", "--env", ENV, "--episodes", "4", "--out", "calm-v0"]) == 0
    run = rollhouse.fit("llcp", dataset="calm-v0", out=tmp_path / "a", steps=1, updates=1, progress=False)
    assert run.metrics()[-1]["model/safe_episodes"] == 4
    with pytest.raises(InputError, match="whole episodes without a cost"):
        rollhouse.fit("llcp", ENV, out=tmp_path / "b", steps=1, rollout_steps=5, progress=False)
    assert main(["explain", "pretrained:mazero-3m", "--out", str(tmp_path / "c")]) == 2
    assert "--objects" in capsys.readouterr().err and not (tmp_path / "c").exists()
