import re

import torch
import transformers

import rollhouse
from rollhouse.api.config import configure
from rollhouse.llm_bridges.encoders import PretrainedImageEncoder


def test_a_run_stored_without_the_setting_keeps_its_preprocessing(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    eyes, frames = str(tmp_path / "eyes"), torch.full((1, 16, 16, 3), 200, dtype=torch.uint8)
    torch.manual_seed(0)
    transformers.ViTModel(transformers.ViTConfig(patch_size=112, **sizes)).save_pretrained(eyes)
    transformers.ViTImageProcessorPil().save_pretrained(eyes)
    small = {"steps": 4, "num_envs": 2, "rollout_steps": 2, "eval_episodes": 0, "device": "cpu", "progress": False}
    run = rollhouse.train("ppo", "LangRearrange-v0", out=tmp_path / "run", vision=eyes, **small)

    def features():
        return rollhouse.load(run.path).network.encoder.vision(frames)

    own, former = (PretrainedImageEncoder(eyes, size=size)(frames) for size in (None, 224))
    assert torch.equal(features(), own) and not torch.allclose(own, former, atol=0.01)
    config = run.path / "config.toml"
    config.write_text(re.sub("vision_processor.*", "", config.read_text()))
    assert torch.equal(features(), former)
    assert not configure("ppo", {"env": "LangRearrange-v0", "init": run.path}).vision_processor
