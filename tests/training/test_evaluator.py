import pytest
import torch
from gymnasium import spaces
from rehearsal import captured_pieces
from toy_envs import Corridor, Relay

from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Policy
from rollhouse.engine.execution import Execution, executing
from rollhouse.engine.native import NativeEnv, Outcome
from rollhouse.errors import EnvError, InputError
from rollhouse.training import evaluator
from rollhouse.training.evaluator import Episode, EpisodeCallback, run_episodes, summarise


class Waiting(NativeEnv):
    """Task i lasts `lengths[i]` steps, and each step pays the action."""

    observation_space = action_space = spaces.Discrete(1000)

    def __init__(self, num_envs, lengths=(1, 100), pay=1.0, legal=None):
        super().__init__(num_envs)
        self.lengths, self.pay, self.legal = torch.tensor(lengths), pay, legal
        self.task_splits = ["short" if length == 1 else "long" for length in lengths]

    def initial(self, key, task):
        return {"left": self.lengths[task]}

    def transition(self, state, actions, key):
        return {"left": state["left"] - 1}, Outcome(actions * self.pay, state["left"] == 1)

    def observe(self, state):
        return state["left"]

    def legal_actions(self, state):
        return None if self.legal is None else (state["left"] != self.legal).unsqueeze(-1).expand(-1, 1000)


class Counting(Policy):
    """Its action is the number of steps that it remembers, this one included."""

    def initial_memory(self, rows, device):
        return {"count": torch.ones(rows, dtype=torch.int64, device=device)}

    def act(self, step, memory, key, greedy):
        return Decision(memory["count"], {"count": memory["count"] + 1})


class Wandering(Policy):
    def act(self, step, memory, key, greedy):
        return Decision(random.categorical(key, step.action_mask.float().log()))


@pytest.mark.parametrize("num_envs", [1, 2, 3, 16])
def test_short_episodes_are_not_favoured_and_memory_starts_afresh(num_envs):
    episodes = run_episodes(Waiting(num_envs), Counting(), 10)
    assert [(e.index, e.length, e.total_reward) for e in episodes] == [
        (index, *((100, 5050) if index % 2 else (1, 1))) for index in range(10)
    ]


def test_sampled_episodes_do_not_depend_on_the_batch_but_on_the_seed():
    results = [run_episodes(Corridor(n, seed=n), Wandering(), 20, seed=3, greedy=False) for n in (1, 7, 32)]
    assert results[0] == results[1] == results[2]
    assert len({(episode.length, episode.cost) for episode in results[0]}) > 3
    other = run_episodes(Corridor(7), Wandering(), 20, seed=4, greedy=False)
    assert [episode.length for episode in other] != [episode.length for episode in results[0]]


def test_tasks_run_in_order_under_their_splits():
    episodes = run_episodes(Corridor(2), Wandering(), 6)
    assert [episode.task for episode in episodes] == [0, 1, 2, 0, 1, 2]
    splits = summarise(episodes)["splits"]
    assert {name: part["episodes"] for name, part in splits.items()} == {"english": 2, "german": 2, "japanese": 2}


@pytest.mark.parametrize("num_envs", [1, 7])
def test_a_rehearsed_evaluation_gives_the_same_episodes(num_envs):
    def episodes():
        return [
            run_episodes(Corridor(num_envs), Wandering(), 20, seed=3, greedy=False),
            run_episodes(Waiting(num_envs, lengths=(1, 40)), Counting(), 6),
        ]

    with executing(Execution(rehearse=True)), captured_pieces() as replays:
        rehearsed = episodes()
    assert rehearsed == episodes() and replays["_EpisodeRunner._step"] > 40


def test_a_teams_return_is_the_mean_over_its_agents():
    class Still(Policy):
        def act(self, step, memory, key, greedy):
            return Decision(torch.zeros(len(key), 3, 2))

    class Fuel(EpisodeCallback):
        def started(self, rows, step):
            self.steps = step.state[0].clamp(max=5).mean().item()

    (episode,) = run_episodes(Relay(1), Still(), 1, callbacks=[fuel := Fuel()])
    assert episode.total_reward == pytest.approx(2 * fuel.steps)


def test_watchers_see_each_step_of_each_episode_once():
    events = {index: [] for index in range(5)}

    class Log(EpisodeCallback):
        def started(self, rows, step):
            for row, index in rows.items():
                events[index].append(int(step.obs[row]))

        def stepped(self, rows, actions, step):
            self.started(rows, step)

        def finished(self, episode):
            events[episode.index].append("end")

    run_episodes(Waiting(2, lengths=(1, 3)), Counting(), 5, callbacks=[Log()], tasks=[0, 1, 0, 1, 0])
    assert events == {index: [3, 2, 1, 0, "end"] if index % 2 else [1, 0, "end"] for index in range(5)}


def test_summary_of_known_episodes():
    summary = summarise([Episode(i, i, reward, 2 * i, reward > 1, cost=1.0) for i, reward in enumerate([1, 2, 3, 6])])
    figures = [summary[key] for key in ("episodes", "return_mean", "length_mean", "success_rate", "cost_mean")]
    assert figures == [4, 3, 3, 0.75, 1]
    assert summary["return_ci"][0] < 3 < summary["return_ci"][1]
    assert summary["success_ci"][0] < 0.75 < summary["success_ci"][1] <= 1
    assert "splits" not in summary


def test_an_endless_episode_is_cut_with_a_warning(monkeypatch):
    monkeypatch.setattr(evaluator, "FALLBACK_EPISODE_STEPS", 20)
    with pytest.warns(UserWarning, match="cut at 20 steps"):
        assert [episode.length for episode in run_episodes(Waiting(2), Counting(), 3, tasks=[0, 1, 0])] == [1, 20, 1]


def test_an_ended_episode_needs_no_legal_action_but_a_running_one_does():
    assert len(run_episodes(Waiting(2, lengths=(1, 3), legal=0), Counting(), 2)) == 2
    with pytest.raises(EnvError, match="env 1 allows no action"):
        run_episodes(Waiting(2, lengths=(1, 3), legal=2), Counting(), 2)


def test_refusals():
    with pytest.raises(EnvError, match="env 0 returned a non-finite reward"):
        run_episodes(Waiting(1, pay=torch.nan), Counting(), 1)
    with pytest.raises(InputError, match="at least 1"):
        run_episodes(Waiting(1), Counting(), 0)
