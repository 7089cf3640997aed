"""`rollhouse generate`: textures and objects, from a diffusion prior."""

from pathlib import Path
from typing import Annotated

import tyro

from rollhouse.cli.arguments import PRIOR, File, NewFile
from rollhouse.errors import InputError
from rollhouse.runs.progress import Progress, waiting
from rollhouse.terminal import printable


def textures(
    out: Annotated[str, tyro.conf.arg(metavar="DIR")],
    label: str | None = None,
    height: int = 64,
    width: int | None = None,
    count: int = 8,
    prior: str = PRIOR,
    steps: int = 25,
    guidance: float = 2.0,
    dilated_share: float = 0.6,
    disperse: bool = False,
    damp_noise: bool = False,
    seed: int = 0,
    device: str = "auto",
) -> None:
    """Draw textures larger than the prior was trained on, as PNG files.

    Args:
        out: The folder to add them to.
        label: The prior's class. The shipped one has emblem, poster and rug.
        width: By default, the height.
        prior: A run of `rollhouse fit prior`, or a diffusers model by name or folder.
        guidance: How strongly the label counts.
        dilated_share: The share of the steps that widen the convolutions; 0 samples directly.
        disperse: Widen by denser kernels, as well as by gaps.
        damp_noise: Use the widest convolutions only in the guidance.
    """
    from rollhouse.data.pictures import png_bytes
    from rollhouse.engine.device import resolve_device
    from rollhouse.engine.random import derive_seed
    from rollhouse.stored import require_new, write_new
    from rollhouse.world_models.diffusion import draw_textures, load_prior

    if count < 1:
        raise InputError(f"--count must be at least 1, not {count}")
    model, width = load_prior(prior).to(resolve_device(device)), height if width is None else width
    if label is None and len(model.labels) > 1:
        raise InputError(f"choose a --label from {', '.join(model.labels)}")
    model.of_label(label, 1)
    paths = [require_new(Path(out, f"{label or 'texture'}-{height}x{width}-{seed}-{n}.png")) for n in range(count)]
    with Progress("textures", count) as progress:
        for index, path in enumerate(paths):
            (pixels,) = draw_textures(
                model,
                height,
                width,
                label,
                seed=derive_seed(seed, index),
                steps=steps,
                guidance=guidance,
                dilated_share=dilated_share,
                disperse=disperse,
                damp_noise=damp_noise,
            )
            write_new(path, png_bytes(pixels.cpu().numpy()))
            progress.update(index + 1)
    print(printable(f"wrote {count} textures in {out}"))


def lifted_object(
    picture: str,
    /,
    out: NewFile,
    elevation: float = 20.0,
    depth: File = None,
    prior: str = PRIOR,
    steps: int = 150,
    rounds: int = 2,
    seed: int = 0,
    device: str = "auto",
) -> None:
    """Lift one picture to a 3D object, as a binary glTF file.

    Args:
        picture: One object on a transparent background.
        out: The new .glb file. For LangRearrange's `assets`, name it after its category.
        elevation: The degrees that the picture's camera looks down by.
        depth: A grey picture of the same size, in which brighter is farther.
        prior: A run of `rollhouse fit prior --objects N`.
        steps: The steps that find the shape.
        rounds: The rounds that then refine the texture.
    """
    from rollhouse.engine.device import resolve_device
    from rollhouse.stored import require_new, write_new
    from rollhouse.world_models.diffusion import lift, load_prior

    if require_new(out).suffix.lower() != ".glb":
        raise InputError(f"--out must end in .glb, and {out} does not")
    with waiting("lifting"):
        model = load_prior(prior).to(resolve_device(device))
        data = lift(model, picture, elevation, depth, steps=steps, rounds=rounds, seed=seed)
    write_new(out, data)
    print(printable(f"wrote {out}"))


def main(argv: list[str]) -> None:
    tyro.extras.subcommand_cli_from_dict(
        {"textures": textures, "object": lifted_object},
        args=argv,
        prog="rollhouse generate",
        config=(tyro.conf.FlagCreatePairsOff,),
    )
