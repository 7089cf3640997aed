"""Draw the docs' pictures of the disturbances, of the diffusion prior and of textured apartments."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from experiments.dreamcraft3d import views_of
from experiments.perceiving import POLICY, save_sheet

import rollhouse
from rollhouse.data.pictures import png_bytes
from rollhouse.envs.rearrange.scene.objects import object_mesh
from rollhouse.envs.rearrange.scene.turntable import in_unit_ball
from rollhouse.envs.wrappers import wrap
from rollhouse.world_models.diffusion import draw_textures, load_prior
from rollhouse.world_models.diffusion.orbit import relative_pose
from rollhouse.world_models.diffusion.sampling import as_frames, sample, signed

IMAGES = Path(__file__).resolve().parent.parent / "docs" / "images"
DISTURBANCES = ("resize:16", "noise", "blur", "fog", "occlusion", "mask", "pgd")


def frames(count: int, steps: int, specs: list[str], **kwargs: Any) -> list[torch.Tensor]:
    batch = rollhouse.make("LangRearrange-v0", count, "cpu", split="new_scenes", **kwargs)
    env = wrap(batch, specs, rollhouse.load(POLICY))
    step: Any = env.reset(seed=3)
    for _ in range(steps):
        step = env.step(env.expert_action())
    return list(step.obs["rgb"])


if __name__ == "__main__":
    disturbed = [frames(1, 1, specs)[0] for specs in ([], *([spec] for spec in DISTURBANCES))]
    save_sheet(IMAGES / "disturbances.png", {"": disturbed}, ["clean", *DISTURBANCES])

    prior, given = load_prior(), 255 * views_of(in_unit_ball(object_mesh("mug")), torch.tensor([[0.0, 20]]))[..., :3]
    pose = relative_pose(60.0 * torch.arange(1, 6), torch.full((5,), 20.0), torch.full((5,), 20.0))
    condition = prior.of_label("object", 5)._replace(reference=signed(given).expand(5, -1, -1, -1), pose=pose)
    rows = {
        "Frames": list(draw_textures(prior, 64, 64, "frame", 6, guidance=1)),
        "Textures": [own for label in ("emblem", "poster", "rug") for own in draw_textures(prior, 32, 32, label, 2)],
        "A view, and others": [given[0].byte(), *as_frames(sample(prior, (3, 32, 32), torch.arange(5), 20, condition))],
    }
    save_sheet(IMAGES / "diffusion.png", rows, [""] * 6)

    with tempfile.TemporaryDirectory() as folder:
        for surface, label in {"rug": "rug", "poster": "poster", "wall": "emblem", "worktop": "rug"}.items():
            Path(folder, surface).mkdir()
            for index, pixels in enumerate(draw_textures(prior, 64, 64, label, 3)):
                Path(folder, surface, f"{index}.png").write_bytes(png_bytes(pixels.numpy()))
        looks: dict[str, Any] = {"Plain": {}, "Textured": {"textures": folder}}
        rows = {
            name: [f for n in (0, 1) for f in frames(3, n, [], resolution=128, **own)] for name, own in looks.items()
        }
        save_sheet(IMAGES / "textures.png", rows, [""] * 6)
