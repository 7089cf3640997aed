"""The shipped compact policy behind a PAC-FNO, and behind plain resizing, on cameras of other sizes and qualities."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import rollhouse
from experiments.claims import SUCCESS, Options, claim, claims_table, gathered, markdown, result_of
from experiments.perceiving import (
    AGREEMENT,
    POLICY,
    agreement,
    fitted,
    save_sheet,
    shown_through,
    states_of,
    success,
    unseen_apartments,
)
from rollhouse.api.config import configure
from rollhouse.engine import random
from rollhouse.engine.tensors import Tensors
from rollhouse.methods.attacks.policy_outputs import PolicyInput
from rollhouse.methods.pac_fno.fit import PacFNOFitter
from rollhouse.nn.corruptions import resized, to_frames

STATES, JOINT = 600, {"joint_share": 0.4}
CAMERAS = {f"{side} px": [f"resize:{side}"] for side in (16, 24, 32, 48)} | {"clean": [], "96 px": ["resize:96"]}
CAMERAS |= {name: [name] for name in ("noise", "fog", "blur", "occlusion")}
NATIVE = (24, 32, 96)
ARMS = {
    "resize": "Resizing",
    "pac-fno": "PAC-FNO",
    "both": "PAC-FNO, both stages",
    "tuned": "Resizing, tuned policy",
    "low-pass": "12 modes",
    "single": "One branch",
}
ABLATIONS: dict[str, dict[str, Any]] = {"low-pass": {"modes": 12}, "single": {"branches": 1}}


class Resized(PacFNOFitter):
    """The baseline: no front end, and the policy itself learns from the same examples."""

    def outputs_on(self, batch: Tensors, images: Tensor) -> Tensor:
        return self.teacher(PolicyInput.of(batch).with_obs({"rgb": to_frames(resized(images, (64, 64)), whole=False)}))

    def learn(self, key: Tensor, steps: int) -> Tensors:
        config, batch = self.config, self.sample_batch(random.fold(key, 0))
        loss = self.loss(batch, config.scales[steps // config.minibatch_size % len(config.scales)], random.fold(key, 1))
        self.policy_optimizer.minimize(loss, self.phase(steps, 0)[1] * config.joint_rate)
        return {"loss/divergence": loss.detach()}


def run(options: Options) -> dict[str, Any]:
    rows = gathered(options, {"cameras": lambda _: [_seed(options, seed) for seed in options.seeds()]})

    def scores(arm: str, measure: str, *cameras: str) -> list[float]:
        return [fmean(seed[arm][measure][camera] for camera in cameras) for seed in rows["cameras"]]

    groups = {"16 and 24 pixels": ("16 px", "24 px"), "Noise and fog": ("noise", "fog"), "Blur, held out": ("blur",)}
    parts = [
        claim(name, metric, scores("pac-fno", measure, *own), None, {"resizing": scores("resize", measure, *own)})
        for measure, metric in (("agreement", AGREEMENT), ("success", SUCCESS))
        for name, own in groups.items()
    ]
    parts.append(claim("The clean camera", SUCCESS, scores("pac-fno", "success", "clean"), 0.98))
    return result_of(parts, rows)


def _seed(options: Options, seed: int) -> dict[str, Any]:
    def folder(arm: str) -> Any:
        return options.runs / f"{arm}-{seed}"

    preset = configure("pac-fno", {}).to_settings()
    equal = {name: preset[name] for name in ("steps", "num_envs", "rollout_steps", "minibatch_size", "learning_rate")}
    original, env = rollhouse.load(POLICY), unseen_apartments()
    tuned = fitted("experiments.pac_fno:Resized", folder("tuned"), seed, joint_share=1.0, **equal)
    arms = {"resize": (original, "resize:64"), "tuned": (rollhouse.load(tuned), "resize:64")}
    for arm, settings in ({"pac-fno": {}, "both": JOINT} | (ABLATIONS if seed == options.seed else {})).items():
        run = fitted("pac-fno", folder(arm), seed, **settings)
        arms[arm] = rollhouse.load(run) if arm == "both" else original, f"pac-fno:{run}"
    states, row, pictures = states_of(original, env, STATES, seed), {}, {}
    for arm, (policy, last) in arms.items():
        views = {name: shown_through(env, [*specs, last], policy, states, seed) for name, specs in CAMERAS.items()}
        row[arm] = {
            "agreement": {name: agreement(policy, view, states) for name, view in views.items()},
            "success": {name: success(policy, [*specs, last], seed) for name, specs in CAMERAS.items()}
            | {f"rendered at {side}": success(policy, [last], seed, side) for side in NATIVE},
        }
        busiest = int(states["obs.rgb"][:60].float().diff(dim=1).abs().flatten(1).mean(1).argmax())
        pictures[ARMS[arm]] = [torch.clone(view.obs["rgb"][busiest]) for view in views.values()]
    if seed == options.seed:
        save_sheet(
            options.runs / "pac-fno.png", {ARMS[a]: pictures[ARMS[a]] for a in ("resize", "pac-fno")}, [*CAMERAS]
        )
    return row


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    seeds = result["rows"]["cameras"]

    def cell(arm: str, camera: str) -> str:
        own = [seed[arm] for seed in seeds]
        means = [fmean(s[key][camera] for s in own) for key in ("success", "agreement") if camera in own[0][key]]
        return " / ".join(f"{100 * mean:.0f}" for mean in means)

    arms = {arm: label for arm, label in ARMS.items() if arm not in ABLATIONS}
    lines = [[camera, *(cell(arm, camera) for arm in arms)] for camera in seeds[0]["resize"]["success"]]
    return {"claims": claims_table(result), "cameras": markdown(["Success / agreement, %", *arms.values()], lines)}
