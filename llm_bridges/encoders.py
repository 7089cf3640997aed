"""Frozen pretrained encoders of text and of images."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine.device import resolve_device
from rollhouse.errors import InputError
from rollhouse.llm_bridges.pretrained import Frozen, load_config, load_pretrained, load_tokenizer
from rollhouse.llm_bridges.table import TextTable, decode_rows
from rollhouse.runs.progress import Progress

SENTENCE_MODEL, PICTURE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
MAX_TOKENS = 128  # later tokens are not read
CHUNK = 16  # texts encoded together, in order of length
BATCH, MOST_SENTENCES = 1024, 200_000  # embedded between updates of the progress, and remembered
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PretrainedTextEncoder(Frozen):
    """A `TextEncoder` from a model such as MiniLM, or from the encoder half of one such as Flan-T5."""

    def __init__(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        auto_class = "AutoModelForTextEncoding" if load_config(name).is_encoder_decoder else "AutoModel"
        super().__init__(load_pretrained(auto_class, name, dtype=dtype))
        self.tokenizer, self.output_size = load_tokenizer(name), self.model.config.hidden_size
        self._table = TextTable(self._read)
        self._sentences: dict[str, Tensor] = {}

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode(decode_rows(text))

    def encode(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Unit vectors `[B, tokens, output_size]`, zero in the padding, and which tokens are real."""
        store, rows, present = self._table.lookup(texts)
        return store[rows] * present.unsqueeze(-1), present

    @torch.no_grad()
    def embed(self, texts: Sequence[str], visible: bool = False) -> Tensor:
        """One unit vector for each text, on the host: the mean of its tokens'."""
        if len(self._sentences) > MOST_SENTENCES:
            self._sentences.clear()
        if missing := [text for text in dict.fromkeys(texts) if text not in self._sentences]:
            with Progress("texts", len(missing), visible=visible and len(missing) > BATCH) as progress:
                for start in range(0, len(missing), BATCH):
                    tokens, lengths = self._read(batch := missing[start : start + BATCH])
                    sums = torch.stack([own.sum(0) for own in tokens.cpu().split(lengths)])
                    self._sentences.update(zip(batch, functional.normalize(sums, dim=-1), strict=True))
                    progress.update(start + len(batch))
        return torch.stack([self._sentences[text] for text in texts])

    def clear_cache(self) -> None:
        self._table.clear()

    def _read(self, texts: list[str]) -> tuple[Tensor, list[int]]:
        ids = [
            torch.tensor(row or [0]) for row in self.tokenizer(texts, truncation=True, max_length=MAX_TOKENS).input_ids
        ]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        states: dict[int, Tensor] = {}
        for start in range(0, len(order), CHUNK):
            chunk = order[start : start + CHUNK]
            padded = torch.nn.utils.rnn.pad_sequence([ids[index] for index in chunk], True, -1).to(self.model.device)
            hidden = self.model(input_ids=padded.clamp(min=0), attention_mask=padded >= 0).last_hidden_state
            states |= {index: hidden[row, : len(ids[index])] for row, index in enumerate(chunk)}
        tokens = torch.cat([states[index] for index in range(len(ids))]).float()
        return functional.normalize(tokens, dim=-1), [len(row) for row in ids]


@lru_cache(maxsize=2)
def sentence_encoder(name: str = SENTENCE_MODEL) -> PretrainedTextEncoder:
    """The one that the tools share, so that a process loads it once and reads each text once."""
    with torch.random.fork_rng(devices=[]):
        return PretrainedTextEncoder(name).to(resolve_device(None))


class PretrainedImageEncoder(Frozen):
    """An `Encoder` from a vision transformer such as DINOv2: its class token, for frames resized to `size` a side."""

    def __init__(self, name: str, dtype: torch.dtype = torch.float32, size: int = 224) -> None:
        super().__init__(load_pretrained("AutoModel", name, dtype=dtype))
        if self.model.main_input_name != "pixel_values" or not hasattr(self.model.config, "patch_size"):
            raise InputError(f"{name} is not a vision transformer")
        self.output_size, self.size = self.model.config.hidden_size, size

    def forward(self, images: Tensor) -> Tensor:
        pixels = functional.interpolate(images.permute(0, 3, 1, 2) / 255, self.size, mode="bilinear", antialias=True)
        mean, std = (pixels.new_tensor(values).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        return self.model(pixel_values=((pixels - mean) / std).to(self.model.dtype)).last_hidden_state[:, 0].float()


@torch.no_grad()
def embed_pictures(pictures: Tensor, name: str = PICTURE_MODEL, visible: bool = False) -> Tensor:
    """Unit vectors of uint8 `[B, H, W, 3]`. DINOv2 takes any size, so it reads small frames at about their own."""
    config = load_config(name)
    patch = config.patch_size if config.model_type == "dinov2" else 224
    encoder = PretrainedImageEncoder(name, size=min(224, -(-max(pictures.shape[1:3]) // patch) * patch))
    encoder.to(device := resolve_device(None))
    parts: list[Tensor] = []
    with Progress("pictures", len(pictures), visible=visible) as progress:
        for batch in pictures.split(4 * CHUNK):
            parts.append(encoder(batch.to(device)).cpu())
            progress.update(sum(map(len, parts)))
    return functional.normalize(torch.cat(parts), dim=-1)
