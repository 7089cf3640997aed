"""The network that runs at each step: a row for each argument of the actions, all with the same weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.agents.llarp.named.names import ActionNames
from rollhouse.engine.tensors import Tensors
from rollhouse.nn.layers import GRU, MLP, linear

SEEN, NOTED = 4, 4  # the numbers that a row reads off the observation, and that it remembers
TRACE_DECAY = 0.9


class Controller(nn.Module):
    """From the reader's rows and the observation's features to the actions' logits.

    Beside a GRU's state, the memory has a fading trace of each action taken, and for each argument a learned note of
    how things stood when it was last the choice of its verb.
    """

    cells: Tensor
    kinds: Tensor

    def __init__(self, names: ActionNames, features: int, size: int, layers: int) -> None:
        super().__init__()
        self.shape, self.size = (len(names.arguments), names.verbs), size
        self.register_buffer("cells", names.cells, persistent=False)
        self.register_buffer("kinds", torch.eye(names.verbs)[names.kinds], persistent=False)
        self.identity = nn.Parameter(torch.randn(len(names.arguments), size) / 10)
        self.see = nn.Parameter(torch.randn(features, len(names.arguments) * SEEN) / 10 / features**0.5)
        self.from_step, self.from_features = linear(SEEN + 3 * names.verbs + 1, size), linear(features, size, 0.5)
        self.first, self.pool = linear(size, size), MLP(2 * size, [2 * size], "relu", norm=True)
        self.gru, self.note, self.from_note = GRU(2 * size, size), linear(2 * size, NOTED), linear(NOTED, size, 1.0)
        self.from_row = nn.ModuleList(linear(size, size, 1.0) for _ in range(layers))
        self.from_all = nn.ModuleList(linear(size * (1 if index else 3), size, 0.7) for index in range(layers))
        self.score, self.output_size = linear(size, names.verbs, 0.01), 3 * size

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        shapes = {"state": (self.size,), "traces": (len(self.cells),), "notes": (self.shape[0], NOTED)}
        return {name: torch.zeros(rows, *shape, device=device) for name, shape in shapes.items()}

    def forward(
        self, memory: Tensors, reading: Tensor, features: Tensor, last_action: Tensor, first: Tensor, forgets: Tensor
    ) -> tuple[Tensor, Tensor, Tensors]:
        """Over `[T, B, ...]` steps: the logits, a summary of each step, and the memory after the last.

        All the memory is reset at `first`, and the GRU's state also where it `forgets`.
        """
        kept, traces, notes = (~first).unsqueeze(-1), [memory["traces"]], [memory["notes"]]
        decays = kept * TRACE_DECAY ** last_action.sum(2, keepdim=True)
        for decay, action in zip(decays, last_action * kept, strict=True):
            traces.append(torch.maximum(decay * traces[-1], action))
        table = features.new_zeros(*first.shape, self.kinds.numel()).index_copy(2, self.cells, torch.stack(traces[1:]))
        table = table.unflatten(2, self.shape)
        taken = table.sign()
        is_latest = (taken * (table == table.amax(2, keepdim=True)) * self.kinds).sum(3, keepdim=True)
        # Large weights grow faster, so a row comes to read the few features that are about its argument.
        seen = (features @ (self.see * (1 + 12 * self.see.abs()))).unflatten(2, (-1, SEEN))
        step = self.from_step(torch.cat([seen, taken, table, table.floor(), is_latest], 3))

        rows = reading[:, :, 1:] + self.identity + step
        general = reading[:, :, 0] + self.from_features(features)
        rows = rows + self.first(rows.relu())
        pooled = self.pool(torch.cat([rows.amax(2), general], 2))
        states = self.gru(pooled, memory["state"], first | forgets)
        for keep, share, note in zip(kept, is_latest, self.note(pooled).unsqueeze(2), strict=True):
            notes.append(torch.lerp(notes[-1] * keep.unsqueeze(-1), note.float(), share))
        rows = rows + self.from_note(torch.stack(notes[1:]))

        whole = summary = torch.cat([pooled, states], 2)
        for index, (from_row, from_all) in enumerate(zip(self.from_row, self.from_all, strict=True)):
            whole = functional.layer_norm(rows.amax(2), [self.size]) if index else whole
            rows = rows + (from_row(rows) + from_all(whole).unsqueeze(2)).relu()
        logits = self.score(rows).flatten(2).index_select(2, self.cells)
        return logits, summary, {"state": states[-1], "traces": traces[-1], "notes": notes[-1]}
