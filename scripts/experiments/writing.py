"""Writing text as a control task, so that cloning its expert trains a character-level language model."""

import re
from functools import cache
from itertools import pairwise
from pydoc_data.topics import topics

import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import NativeEnv, Outcome
from rollhouse.engine.tensors import Tensors

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
PASSAGE, PROMPT = 512, 32


@cache
def corpus() -> str:
    """The prose of the language reference that ships with Python, each paragraph once."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = (part for part in paragraphs if not part.startswith(" "))
    return " ".join(re.findall("[a-z]+", " ".join(prose).lower()))


class Writing(NativeEnv):
    """Shows the last letter and takes the next. A passage's first letters are a prompt, which no action changes.

    The return is the number of different pairs of neighbouring words, written after the prompt, that the corpus has
    too. So nonsense earns nothing, and neither does a loop.
    """

    max_episode_steps = PASSAGE
    capturable = stochastic = False

    def __init__(
        self, num_envs: int = 1, device: str | torch.device = "cpu", seed: int = 0, max_episode_steps: int | None = None
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        self.observation_space = self.action_space = spaces.Discrete(len(ALPHABET))
        letters = torch.tensor([*map(ALPHABET.index, corpus())], device=self.device)
        self.passages = letters.unfold(0, PASSAGE + 1, PASSAGE + 1)
        self.task_splits = ["passages"] * len(self.passages)
        self.known = set(pairwise(corpus().split()))

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        drawn = random.integers(key, 1, len(self.passages))[:, 0]
        task = drawn if task is None else torch.where(task < 0, drawn, task)
        return {"task": task, "text": self.passages[task], "place": torch.zeros_like(task)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        place = (state["place"] + 1).clamp(max=PASSAGE)
        letters = torch.where(place < PROMPT, self.passages[state["task"], place], actions)
        text = state["text"].scatter(1, place.unsqueeze(1), letters.unsqueeze(1))
        reward = torch.zeros(len(place), device=self.device)
        for row in (place == self.max_episode_steps).nonzero()[:, 0].tolist():
            words = "".join(ALPHABET[letter] for letter in text[row, PROMPT : place[row] + 1].tolist()).split()
            reward[row] = len(set(pairwise(words[1:-1])) & self.known)  # the outer two may be cut
        after = state | {"text": text, "place": place}
        return after, Outcome(reward, torch.zeros_like(place, dtype=torch.bool), extras=self.idle_extras(state))

    def observe(self, state: Tensors) -> Tensor:
        return state["text"].gather(1, state["place"].unsqueeze(1))[:, 0]

    def idle_extras(self, state: Tensors) -> Tensors:
        return {"task": state["task"]}

    def expert_action(self, expert: str | None = None) -> Tensor:
        return self.passages[self.state["task"], (self.state["place"] + 1).clamp(max=PASSAGE)]
