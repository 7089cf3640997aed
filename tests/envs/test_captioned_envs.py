import numpy as np
import pytest
import torch

import rollhouse
from rollhouse.envs.corridor import GARDEN, LEFT, LURE, RIGHT, USE, VAULT, WAIT
from rollhouse.envs.rearrange.world import ACTIONS
from rollhouse.llm_bridges.table import decode_rows


def said(step):
    return decode_rows(step.extras["caption"])[0]


@pytest.mark.parametrize(("way", "captions", "pay"), [(RIGHT, VAULT, 1), (LEFT, GARDEN, 0)])
def test_the_corridors_gates_block_until_used_and_only_the_vault_pays(way, captions, pay):
    env = rollhouse.make("rollhouse/Corridor-v0", 1, "cpu")
    env.reset()
    steps = [env.step(torch.tensor([action])) for action in [USE, USE, WAIT, *([way] * 6 + [USE, USE]) * 6, way]]
    assert [said(step) for step in steps if said(step)] == [LURE, LURE, *captions]
    assert [step.obs[0, 1].item() for step in steps[:10]] == [2, 2, 0, 0, 0, 0, 1, 1, 1, 0]
    assert (sum(step.reward.item() for step in steps), steps[-1].success.item()) == (pay, pay)
    assert steps[-1].obs.tolist() == [[48 * pay, 0]]
    assert ("'...@ vault" if pay else "garden @...'") in env.render(0, "ansi")


def test_the_corridors_expert_wins_from_every_start():
    env = rollhouse.make("rollhouse/Corridor-v0", 400, "cpu", scattered=True)
    assert len(env.reset().obs[:, 0].unique()) == 49
    steps = [env.step(env.expert_action()) for _ in range(80)]
    assert steps[-1].success.all() and steps[-1].truncated.all()
    assert sum(step.reward for step in steps).eq(1).all()


def test_rearrange_captions_say_what_was_done(tmp_path):
    (tmp_path / "tasks.jsonl").write_text(
        '{"id": "t", "instruction": "Tidy.", "objects": [{"category": "rubiks_cube", "at": "tv_stand"}],'
        '"goal": {"on": {"object": "rubiks_cube", "at": "sink"}}}'
    )
    env = rollhouse.make("LangRearrange-v0", 1, "cpu", tasks=tmp_path / "tasks.jsonl", rgb=False, captions=True)
    assert said(env.reset()) == ""
    story = {
        "place sofa": "You fail to put anything on the sofa.",
        "navigate tv_stand": "You go to the TV stand.",
        "pick rubiks_cube": "You pick up the rubiks cube.",
        "open fridge": "You fail to open the fridge.",
        "navigate sink": "You go to the sink.",
        "place sink": "You put the rubiks cube in the sink.",
    }
    assert [said(env.step(torch.tensor([ACTIONS.index(action)]))) for action in story] == list(story.values())


class TestNetHackTasks:
    @pytest.fixture
    def tasks(self):
        pytest.importorskip("nle")
        from rollhouse.envs.external import nethack_tasks

        return nethack_tasks

    @staticmethod
    def wizard(tasks, task, **kwargs):
        """A game in debug mode, and a function that types keys into it and returns the last step."""
        keys = [*range(256)]
        options = {"wizard": True, "spawn_monsters": False, "actions": keys, "fix_moon_phase": True}
        game = tasks.NetHackTask(task, observation_keys=["glyphs", "blstats", "message"], **options, **kwargs)
        game.seed(1, 1, False)
        game.reset()

        def press(text):
            for key in text[:-1]:
                game.nethack.step(ord(key))
            return game.step(ord(text[-1]))

        return game, press

    @staticmethod
    def descend(tasks, press):
        press("\x06")  # show the map
        press("\x14>.")  # teleport to the stairs down
        return press(">")

    @pytest.mark.parametrize("ends", [True, False])
    def test_taking_the_stairs_to_the_level_pays_once_and_keeps_its_message(self, tasks, ends):
        game, press = self.wizard(tasks, "Staircase3", end_on_success=ends)
        for level in (2, 3) if ends else (2, 3, 4):
            obs, reward, terminated, _, info = self.descend(tasks, press)
            assert obs["message"].tobytes().startswith(b"You descend the stairs.")
            assert (obs["blstats"][12], reward, info["success"]) == (level, 50 * (level == 3), level >= 3)
            assert terminated == (ends and level == 3)
        game.close()

    def test_the_oracle_pays_when_met_and_the_sober_task_reads_one_bit(self, tasks):
        game, press = self.wizard(tasks, "OracleSober")
        assert press("s")[1:3] == (0, False)
        game.nethack.step(7)  # create a monster
        for key in b"Oracle\n":
            game.nethack.step(key)
        assert press("y")[1:3] == (50, True)
        game.close()
        glyphs, stats = np.zeros((21, 79), int), np.zeros(27, int)
        glyphs[1, 1], stats[25] = tasks.ORACLE, 512 | 32
        assert [tasks.beside_oracle(glyphs, stats, sober) for sober in (False, True)] == [True, False]

    def test_at_the_eat_prompt_y_eats_and_other_keys_cancel(self, tasks):
        eat, north_west, west = 21, 8, 4
        with rollhouse.make("rollhouse/NetHackScore-v0", 2, "cpu", workers=0, observation_keys=["message"]) as env:
            env.reset()
            assert decode_rows(env.step(torch.tensor([eat, eat])).obs["message"])[0].startswith("What do you want")
            eaten, cancelled = decode_rows(env.step(torch.tensor([north_west, west])).obs["message"])
        assert cancelled == "Never mind."
        assert eaten and "Never mind" not in eaten and "don't have" not in eaten

    def test_a_goal_task_keeps_the_contract(self, tasks):
        keys = ["blstats", "message"]
        with rollhouse.make(
            "rollhouse/NetHackOracle-v0", 2, "cpu", 0, 0, max_episode_steps=9, observation_keys=keys
        ) as env:
            rollhouse.check(env)
            assert env.reset().success is not None
