"""Frozen pretrained text encoders and vision encoders."""

import re
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine.device import resolve_device
from rollhouse.errors import InputError
from rollhouse.llm_bridges.preprocessing import Standardize, own_preprocessing
from rollhouse.llm_bridges.pretrained import Frozen, load_config, load_pretrained, load_tokenizer
from rollhouse.llm_bridges.table import TextTable, decode_rows
from rollhouse.runs.progress import Progress

SENTENCE_MODEL, PICTURE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
MAX_TOKENS = 128  # later tokens are not read
CHUNK = 16  # texts encoded together, in order of length
BATCH, MAX_CACHED = 1024, 200_000  # texts per progress update, and sentence embeddings cached


class PretrainedTextEncoder(Frozen):
    """A `TextEncoder` from a model such as MiniLM, the encoder of one such as Flan-T5, or a multimodal one's text."""

    def __init__(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        auto_class = "AutoModelForTextEncoding" if load_config(name).is_encoder_decoder else "AutoModel"
        model = load_pretrained(auto_class, name, dtype=dtype)
        super().__init__(getattr(model, "text_model", getattr(model, "language_model", model)))
        self.tokenizer, self.output_size = load_tokenizer(name), self.model.config.hidden_size
        self._table = TextTable(self._read)
        self._sentences: dict[str, Tensor] = {}

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode(decode_rows(text))

    def encode(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Unit vectors `[B, tokens, output_size]`, zero in the padding, and the mask `[B, tokens]`."""
        store, rows, present = self._table.lookup(texts)
        return store[rows] * present.unsqueeze(-1), present

    @torch.no_grad()
    def embed(self, texts: Sequence[str], visible: bool = False) -> Tensor:
        """Mean-pooled unit vectors `[len(texts), output_size]`, on the CPU."""
        if len(self._sentences) > MAX_CACHED:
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
        rows = self.tokenizer(texts, truncation=True, max_length=MAX_TOKENS).input_ids
        ids = [torch.tensor(row or [0]) for row in rows]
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
    """A shared encoder, so that a process loads the model once and embeds each text once."""
    with torch.random.fork_rng(devices=[]):
        return PretrainedTextEncoder(name).to(resolve_device(None))


class PretrainedImageEncoder(Frozen):
    """A vision encoder from an image model, or from a vision tower such as CLIP's, with its processor and pooling.

    With a `size`, frames are resized to that square and normalised as for ImageNet, and the first token is used.
    """

    def __init__(self, name: str, dtype: torch.dtype = torch.float32, size: int | None = None) -> None:
        config = load_config(name)
        if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide most of each frame, at random
            config.mask_ratio = 0.0
        model = load_pretrained("AutoModel", name, config=config, dtype=dtype)
        tower = getattr(model, "vision_model", model)
        if getattr(tower, "main_input_name", "pixel_values") != "pixel_values":
            raise InputError(f"{name} is not an image model")
        super().__init__(tower)
        self.preprocess = own_preprocessing(name) if size is None else Standardize((size, size))
        self._pools = size is None
        self._has_class_token = any(re.search("cls_token|class_emb", key) for key, _ in tower.named_parameters())
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            self.output_size = self(torch.zeros(1, 32, 32, 3, dtype=torch.uint8)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        """uint8 `[B, H, W, 3]` to `[B, output_size]`."""
        inputs = dict(self.preprocess(images))
        output = self.model(**inputs | {"pixel_values": inputs["pixel_values"].to(self.model.dtype)})
        if self._pools and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1).float()
        tokens = output.last_hidden_state
        return (tokens.mean(1) if self._pools and not self._has_class_token else tokens[:, 0]).float()


@torch.no_grad()
def embed_pictures(pictures: Tensor, name: str = PICTURE_MODEL, visible: bool = False) -> Tensor:
    """Unit vectors of uint8 `[B, H, W, 3]`. DINOv2 takes any size, so it reads small frames at about their own."""
    config, size = load_config(name), None
    if config.model_type == "dinov2":
        size = min(224, -(-max(pictures.shape[1:3]) // config.patch_size) * config.patch_size)
    encoder = PretrainedImageEncoder(name, size=size)
    encoder.to(device := resolve_device(None))
    parts: list[Tensor] = []
    with Progress("pictures", len(pictures), visible=visible) as progress:
        for batch in pictures.split(4 * CHUNK):
            parts.append(encoder(batch.to(device)).cpu())
            progress.update(sum(map(len, parts)))
    return functional.normalize(torch.cat(parts), dim=-1)
