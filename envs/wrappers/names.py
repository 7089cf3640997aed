"""The wrappers that have names. Reading them imports none."""

from collections.abc import Sequence

from rollhouse.imports import Registry

WRAPPERS = Registry(
    {
        "action-repeat": "rollhouse.envs.wrappers.repeat:ActionRepeat",
        "action-scale": "rollhouse.envs.wrappers.actions:ActionScale",
        "atop": "rollhouse.methods.atop.wrapper:AToPWrapper",
        "bad-links": "rollhouse.methods.attacks.wrappers:BadLinks",
        "bilevel": "rollhouse.methods.bilevel.wrapper:BilevelWrapper",
        "blank": "rollhouse.envs.wrappers.observations:Blank",
        "blur": "rollhouse.envs.wrappers.disturbances:Blur",
        "c3": "rollhouse.methods.c3.wrapper:GoalVector",
        "clip-reward": "rollhouse.envs.wrappers.rewards:ClipReward",
        "fgsm": "rollhouse.methods.attacks.wrappers:FGSM",
        "flatten": "rollhouse.envs.wrappers.reshaping:Flatten",
        "fog": "rollhouse.envs.wrappers.disturbances:Fog",
        "fps": "rollhouse.methods.fps.wrapper:FPSWrapper",
        "frame-stack": "rollhouse.envs.wrappers.reshaping:FrameStack",
        "good-at": "rollhouse.methods.good_at.wrapper:GoodATWrapper",
        "idempotent-codec": "rollhouse.methods.idempotent_codec.wrapper:IdempotentCodecWrapper",
        "lgpl": "rollhouse.methods.lgpl.wrapper:LGPLWrapper",
        "link-pgd": "rollhouse.methods.attacks.wrappers:LinkPGD",
        "mask": "rollhouse.envs.wrappers.disturbances:Masked",
        "measure": "rollhouse.envs.wrappers.measuring:Measuring",
        "motif": "rollhouse.envs.wrappers.motif:MotifReward",
        "noise": "rollhouse.envs.wrappers.disturbances:Noise",
        "occlusion": "rollhouse.envs.wrappers.disturbances:Occlusion",
        "pac-fno": "rollhouse.methods.pac_fno.wrapper:PacFNOWrapper",
        "pgd": "rollhouse.methods.attacks.wrappers:PGD",
        "pixels": "rollhouse.envs.wrappers.pixels:Pixels",
        "recat": "rollhouse.methods.recat.wrapper:TreeText",
        "resize": "rollhouse.envs.wrappers.disturbances:Resize",
        "select-task": "rollhouse.methods.forgetting.wrappers:SelectTask",
        "shaping": "rollhouse.methods.bilevel.wrapper:Shaping",
        "task-sequence": "rollhouse.methods.forgetting.wrappers:TaskSequence",
        "text-as-bytes": "rollhouse.envs.text_as_bytes:TextAsBytes",
    }
)


def for_evaluation(specs: Sequence[str]) -> list[str]:
    """A run's wrappers without what serves training alone: a class's `for_evaluation` changes its spec, or drops it."""
    changed = (getattr(WRAPPERS.get(spec.partition(":")[0]), "for_evaluation", str)(spec) for spec in specs)
    return [spec for spec in changed if spec is not None]
