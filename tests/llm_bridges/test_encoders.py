import pytest
import torch
import transformers
from tiny_models import WIDTH, tiny_model

from rollhouse.engine.text import encode_text
from rollhouse.errors import InputError
from rollhouse.llm_bridges import table
from rollhouse.llm_bridges.encoders import PretrainedImageEncoder, PretrainedTextEncoder
from rollhouse.llm_bridges.preprocessing import Standardize
from rollhouse.llm_bridges.pretrained import choose_dtype, load_pretrained
from rollhouse.llm_bridges.table import TextTable, decode_rows

TEXTS = ["go", "a longer text", "go", ""]


@pytest.mark.parametrize("kind", ["bert", "t5", "gemma3"])
def test_tokens_are_the_models_own_whatever_the_batch(kind):
    encoder = PretrainedTextEncoder(tiny_model(kind))
    tokens, present = encoder(torch.from_numpy(encode_text(TEXTS, 32)))
    assert tokens.shape == (4, 13, WIDTH) and present.sum(1).tolist() == [2, 13, 2, 1]
    alone = encoder.model(**encoder.tokenizer(["go"], return_tensors="pt")).last_hidden_state[0]
    torch.testing.assert_close(tokens[0, :2], alone / alone.norm(dim=-1, keepdim=True), atol=1e-5, rtol=1e-5)
    assert not tokens[0, 2:].any() and not encoder.state_dict()
    assert encoder.to("meta").model.device.type == "meta"


def test_the_table_reads_each_text_once_until_it_is_full(monkeypatch):
    asked = []

    def read(texts):
        asked.append(texts)
        return torch.tensor([float(ord(letter)) for text in texts for letter in text]), [len(text) for text in texts]

    texts = TextTable(read)
    for batch in (["ab", "c", "ab"], ["c", "defgh"], ["ab"]):
        store, rows, present = texts.lookup(batch)
        assert ["".join(map(chr, store[r[p]].int().tolist())) for r, p in zip(rows, present, strict=True)] == batch
    assert asked == [["ab", "c"], ["defgh"]]
    monkeypatch.setattr(table, "MAX_BYTES", 8)
    texts.lookup(["ab"])
    assert asked[-1] == ["ab"]


def test_several_texts_are_joined_as_lines():
    first, second = (torch.from_numpy(encode_text(texts, 8)) for texts in (["größe", ""], ["a", "12345678"]))
    assert decode_rows(first, second) == ["größe\na", "\n12345678"]


def test_a_text_model_is_refused_as_eyes():
    with pytest.raises(InputError, match="not an image model"):
        PretrainedImageEncoder(tiny_model("bert"))


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EYES = SIZES | {"image_size": 24, "patch_size": 8, "initializer_range": 0.3}
SQUARE, CROPPED = {"size": {"height": 24, "width": 24}}, {"size": {"shortest_edge": 28}, "crop_size": 24}
# The model's class and settings, its processor's, and the features that its makers use.
IMAGE_MODELS = {
    "dinov2": ("Dinov2Model", EYES, "Bit", CROPPED, lambda model, x: model(**x).pooler_output),
    "vit": ("ViTForImageClassification", EYES, "ViT", SQUARE, lambda model, x: model.vit(**x)[0][:, 0]),
    "ijepa": ("IJepaModel", EYES, "ViT", SQUARE, lambda model, x: model(**x)[0].mean(1)),
    "siglip": (
        *("SiglipModel", {"vision_config": EYES, "text_config": SIZES}, "Siglip", SQUARE),
        lambda model, x: model.vision_model(**x).pooler_output,
    ),
    "clip": (
        *("CLIPModel", {"vision_config": EYES, "text_config": SIZES}, "CLIP", CROPPED),
        lambda model, x: model.vision_model(**x).pooler_output,
    ),
    "flips its channels": ("ViTModel", EYES, "MobileViT", CROPPED, lambda model, x: model(**x).pooler_output),
}


@pytest.mark.parametrize("kind", IMAGE_MODELS)
def test_frames_go_through_the_models_own_processor_and_pooling(kind, tmp_path):
    model_class, settings, family, sizes, features = IMAGE_MODELS[kind]
    model_class = getattr(transformers, model_class)
    torch.manual_seed(0)
    (model := model_class(model_class.config_class(**settings)).eval()).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no image processor"):
        PretrainedImageEncoder(str(tmp_path))
    (processor := getattr(transformers, f"{family}ImageProcessorPil")(**sizes)).save_pretrained(tmp_path)
    frames = torch.randint(32, 224, (2, 5, 7, 3), dtype=torch.uint8).repeat_interleave(4, 1).repeat_interleave(4, 2)
    expected = features(model, processor(list(frames.numpy()), return_tensors="pt"))
    encoder = PretrainedImageEncoder(str(tmp_path))
    assert (encoder(frames) - expected).norm() < 0.02 * expected.norm() and encoder.output_size == 16
    assert isinstance(encoder.preprocess, Standardize) == (family != "MobileViT") and not encoder.state_dict()


def test_weights_that_are_missing_are_not_made_up():
    with pytest.raises(InputError, match=r"lacks 1 of the weights .* lm_head"):
        load_pretrained("AutoModelForCausalLM", tiny_model("mistral"))


@pytest.mark.parametrize(
    ("device", "major", "dtype"), [("cpu", 9, "float32"), (None, 7, "float32"), (None, 8, "bfloat16")]
)
def test_the_automatic_dtype_is_the_devices_own(device, major, dtype, monkeypatch):
    gpu = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_capability": (major, 0)}
    for name, value in gpu.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert choose_dtype("auto", device) == getattr(torch, dtype)
