import pytest
from rehearsal import assert_rehearsal_equal
from scripted_judges import corridor_preferences, corridor_reward

from rollhouse.llm_bridges.preferences import fit_reward

CORRIDOR = "rollhouse/Corridor-v0"
SMALL = {"num_envs": 4, "rollout_steps": 8, "steps": 256, "epochs": 1, "hidden_sizes": (8,), "device": "cpu"}


def test_motif_replays_to_the_same_weights():
    assert_rehearsal_equal("motif", CORRIDOR, reward=corridor_reward(), **SMALL)


def test_the_wrapper_replays_with_the_papers_network(tmp_path):
    fit_reward(corridor_preferences(), network="conv", updates=2, learning_rate=1e-4, held_out=0).save(tmp_path / "r")
    assert_rehearsal_equal("ppo", CORRIDOR, 0, wrap=(f"motif:{tmp_path / 'r'}",), **SMALL)


@pytest.mark.slow
def test_the_nethack_policy_replays():
    assert_rehearsal_equal("motif", "NetHackScore-v0", 0, reward=corridor_reward(), **SMALL)
