"""A frozen causal model's states for a text inside some prompts, computed once and kept on disk."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from rollhouse.atomic_files import cache_folder, replace_atomically
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.llm_bridges.causal import TOLERANCES, require_causal
from rollhouse.llm_bridges.pretrained import Frozen, load_pretrained, load_tokenizer, weights_state

FORMAT_VERSION = 1
MOST_FILES = 30_000  # about 1 GB, for short texts and a model 1,000 wide
TOKENS_PER_PASS = 384
SLOT = "{}"


def text_tokens(tokenizer: Any, texts: Sequence[str]) -> Any:
    """Token ids and character offsets. What a user typed stays text, even where it spells a special token."""
    return tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True)


class PromptStates(Frozen):
    """Reads each text once with every layer, in place of the `{}` in each of the `prompts`.

    The cache's files are named by a hash of the model, the prompts and the text, and hold only states.
    """

    def __init__(self, name: str, prompts: Sequence[str], dtype: torch.dtype, cache: bool = True) -> None:
        if not prompts or any(prompt.count(SLOT) != 1 or prompt.endswith(SLOT) for prompt in prompts):
            raise InputError(f"each prompt needs one {SLOT} for the text, and words after it; got {list(prompts)}")
        super().__init__(load_pretrained("AutoModelForCausalLM", name, dtype=dtype))
        require_causal(self.model, name)
        self.tokenizer, self._name = load_tokenizer(name), name
        self._frames = [
            (self.tokenizer(before).input_ids, self.tokenizer(after, add_special_tokens=False).input_ids)
            for before, after in (prompt.split(SLOT) for prompt in prompts)
        ]
        self._identity = [FORMAT_VERSION, name, weights_state(name), str(dtype), list(prompts)]
        self._folder = _open_folder() if cache else None
        self._room = MOST_FILES

    @torch.no_grad()
    def read(self, texts: Sequence[str]) -> list[Tensors]:
        """For each text, in bfloat16 on the CPU: its `tokens`' states in the middle layer, `[tokens, width]`, and the
        final states at the prompts' `ends`, `[prompts, width]`, from which the model predicts the next word."""
        found = {text: self._stored(text) for text in dict.fromkeys(texts)}
        for chunk in self._chunks(sorted(text for text, states in found.items() if not states)):
            own = [[*before, *ids, *after] for ids in chunk.values() for before, after in self._frames]
            states, start = self._states(own), len(self._frames[0][0])
            for index, (text, ids) in enumerate(chunk.items()):
                parts = states[index * len(self._frames) :][: len(self._frames)]
                tokens, ends = parts[0][0][start : start + len(ids)], torch.stack([end for _, end in parts])
                found[text] = {"tokens": tokens.cpu().bfloat16(), "ends": ends.cpu().bfloat16()}
                self._store(text, found[text])
        return [found[text] for text in texts]

    def _chunks(self, texts: list[str]) -> Iterator[dict[str, list[int]]]:
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        chunk, size = dict[str, list[int]](), 0
        for text, ids in zip(texts, text_tokens(self.tokenizer, texts).input_ids if texts else (), strict=True):
            if limit and (length := len(ids) + max(len(a) + len(b) for a, b in self._frames)) > limit:
                raise InputError(f"a text has {length:,} tokens with its prompt, and {self._name} reads {limit:,}")
            chunk[text], size = ids, size + len(ids) + sum(len(after) for _, after in self._frames)
            if size >= TOKENS_PER_PASS or text is texts[-1]:
                yield chunk
                chunk, size = {}, 0

    def _states(self, sequences: list[list[int]]) -> list[tuple[Tensor, Tensor]]:
        """Each sequence's states in the middle layer, and its last final state."""
        config = self.model.config.get_text_config()
        window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        if (window and max(map(len, sequences)) > window) or not self._follows_masks:
            return [self._tree([sequence])[0] for sequence in sequences]
        return self._tree(sequences)

    @cached_property
    def _follows_masks(self) -> bool:
        """False where tokens also mix outside attention, as by convolution or recurrence."""
        try:
            together = self._tree([[1, 2, 3], [1, 4, 5]])[1][1].float()
        except (RuntimeError, TypeError, ValueError):
            return False
        alone = self._tree([[1, 4, 5]])[0][1].float()
        return bool((together - alone).norm() <= TOLERANCES[self.model.dtype] * alone.norm())

    def _tree(self, sequences: list[list[int]]) -> list[tuple[Tensor, Tensor]]:
        """One pass over the sequences' prefix tree, in which a token attends to its ancestors."""
        nodes: dict[tuple[int, int, int], int] = {}  # by parent, token and position
        paths = []
        for sequence in sequences:
            chain = [-1]
            for position, token in enumerate(sequence):
                chain.append(nodes.setdefault((chain[-1], token, position), len(nodes)))
            paths.append(torch.tensor(chain[1:], device=self.model.device))
        _, ids, positions = torch.tensor(list(nodes), device=self.model.device).T.unsqueeze(1)
        tree = {}
        if len(paths) > 1:
            mask = ids.new_full((len(nodes), len(nodes)), torch.finfo(self.model.dtype).min, dtype=self.model.dtype)
            for path in paths:
                later, earlier = path[torch.tril_indices(len(path), len(path), device=path.device)]
                mask[later, earlier] = 0
            tree = {"attention_mask": mask[None, None], "position_ids": positions}
        output = self.model.base_model(input_ids=ids, use_cache=False, output_hidden_states=True, **tree)
        middle, final = output.hidden_states[len(output.hidden_states) // 2][0], output.last_hidden_state[0]
        return [(middle[path], final[path[-1]]) for path in paths]

    def _path(self, text: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{hashlib.sha256(json.dumps([*self._identity, text]).encode()).hexdigest()}.safetensors"

    def _stored(self, text: str) -> Tensors:
        with suppress(OSError, SafetensorError):
            return load(self._path(text).read_bytes()) if self._folder else {}
        return {}

    def _store(self, text: str, states: Tensors) -> None:
        if self._folder and self._room:
            self._room -= 1
            with suppress(OSError):
                replace_atomically(self._path(text), save(states, {"version": str(FORMAT_VERSION)}))


def _open_folder() -> Path | None:
    """The cache's folder, without its oldest files if it is full. None where it can't be made."""
    folder = cache_folder() / "states"
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # states give their text away
        if len(files := list(folder.glob("*.safetensors"))) > MOST_FILES:
            for old in sorted(files, key=os.path.getmtime)[:-MOST_FILES]:
                old.unlink()
    return folder if os.path.isdir(folder) else None
