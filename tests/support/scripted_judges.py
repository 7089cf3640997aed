"""A back end that answers as a test tells it to, and reward models that need no language model."""

import re
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

import torch

from rollhouse.envs.corridor import CAPTIONS, GARDEN, LURE, VAULT
from rollhouse.llm_bridges.backends import Backend, Reply
from rollhouse.llm_bridges.preferences import Preference, Preferences, RewardModel, fit_reward
from rollhouse.llm_bridges.preferences.networks import CaptionNetwork

_FOLDER = tempfile.TemporaryDirectory(prefix="rewards-")
CORRIDOR_WORTH = dict.fromkeys([*VAULT, LURE], 2) | {"": 1} | dict.fromkeys(GARDEN, 0)


class Scripted(Backend):
    """`reply` and `margin` get a chat's messages joined by line breaks. The margin favours the first answer."""

    def __init__(self, reply=None, margin=None, cache=False):
        super().__init__("scripted", cache)
        self.reply, self.margin, self.asked = reply, margin, []

    def _identity(self):
        return "scripted"

    def _generate(self, chats, max_tokens, stop, deliver):
        for index, chat in enumerate(chats):
            deliver(index, Reply(self.reply(self._note(chat))))

    def _score(self, chats, answers, deliver):
        for index, chat in enumerate(chats):
            margin = self.margin(self._note(chat))
            deliver(index, (min(margin, 0.0) - 1, *[-99.0] * (len(answers) - 2), min(-margin, 0.0) - 1))

    def _note(self, chat):
        self.asked.append("\n".join(message.text for message in chat))
        return self.asked[-1]


def quoted(prompt):
    """The one or two texts that a prompt asks about."""
    if prompt.startswith("Say whether"):  # graded, whose examples come first
        return re.findall(r"^(?:Event|Response): (.*)$", prompt, re.MULTILINE)[-1:]
    return re.findall(r'^(?:Event|Response)(?: [AB])?: "(.*)"$', prompt, re.MULTILINE)


def preferring(worth):
    """Prefers the text of the higher `worth`, however it is asked; or the lower, under a goal with "Do not"."""

    def margin(prompt):
        first, *second = map(worth, quoted(prompt) or [""])
        negated = prompt.rpartition("Goal: ")[2].startswith("Do not")
        return float(sum(second) - first + 0.5 * (not second) if negated else first - sum(second))

    def reply(prompt):
        lead = margin(prompt)
        if prompt.startswith("Say whether"):
            return "Good" if lead > 0 else "Bad"
        if "Yes or No" in prompt:
            return "Yes" if lead > 0 else "No"
        return f"Well. Answer: {'A' if lead > 0 else 'B' if lead < 0 else 'Neither'}"

    return Scripted(reply, margin)


def corridor_preferences():
    worth = CORRIDOR_WORTH
    pairs = product(CAPTIONS, repeat=2)
    return Preferences(
        [Preference(a, b, 0.5 + (worth[a] > worth[b]) / 2 - (worth[a] < worth[b]) / 2) for a, b in pairs]
    )


@cache
def corridor_reward():
    """The folder of a model that pays the vault's gates and the lure."""
    folder = Path(_FOLDER.name, "corridor")
    fit_reward(corridor_preferences(), updates=20, held_out=0).save(folder)
    return str(folder)


class _FirstDigit(CaptionNetwork):
    def __init__(self, offset):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.tensor(offset))

    def prepare(self, captions):
        return captions[:, 0].float()

    def forward(self, inputs):
        return (inputs - ord("0")).clamp(min=0) + self.offset


def digit_reward(offset=0.0):
    """A caption's raw reward is its first digit. It is calibrated on 0 (seven times), 1, 2 and 7."""
    model = RewardModel("digits", _FirstDigit(offset))
    model.calibrate({"0": 7, "1": 1, "2": 1, "7": 1})
    return model
