"""The shipped compact policy behind AToP's purifier, under the attack that it was tuned on and under others."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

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
from rollhouse.engine.tensors import Tensors
from rollhouse.methods.attacks.gradients import pgd_attack
from rollhouse.methods.attacks.policy_outputs import PolicyInput
from rollhouse.methods.common.distillation import TARGET
from rollhouse.methods.pac_fno.fit import PacFNOFitter
from rollhouse.nn.corruptions import to_frames, to_unit

STATES, EPSILON = 256, 8 / 255
ADAPTIVE = "PGD through it"
ATTACKS = {
    "clean": [],
    "FGSM": ["fgsm:through=0"],
    "PGD": ["pgd:through=0"],
    "PGD, l2": ["pgd:norm=2,through=0"],
    "warp": ["pgd:norm=warp,through=0"],
    ADAPTIVE: ["pgd:draws=8,steps=10"],
}
PLAYED = {"clean": [], "PGD": ["pgd:through=0,steps=10"]}
ARMS = {
    "none": "No defence",
    "atop": "AToP",
    "restoring": "AToP, policy weight 0",
    "no-transform": "No random transform",
    "adversarial": "Adversarially trained policy",
}


class Hardened(PacFNOFitter):
    """The baseline: a copy of the policy learns to keep its own decisions under FGSM, with no purifier."""

    def outputs_on(self, batch: Tensors, images: Tensor) -> Tensor:
        return self.teacher(PolicyInput.of(batch).with_obs({"rgb": to_frames(images, whole=False)}))

    def learn(self, key: Tensor, steps: int) -> Tensors:
        batch, teacher = self.sample_batch(key), self.teacher
        clean, target = to_unit(batch["obs.rgb"]), batch[TARGET]
        shown = pgd_attack(
            lambda images, _: teacher.attack_loss(self.outputs_on(batch, images), target), clean, (0, 1), EPSILON
        )
        loss = teacher.divergence(self.outputs_on(batch, shown), target, self.config.temperature).mean()
        self.policy_optimizer.minimize(loss, self.phase(steps, 0)[1] * self.config.joint_rate)
        return {"loss/divergence": loss.detach()}


def run(options: Options) -> dict[str, Any]:
    rows = gathered(options, {"attacks": lambda _: [_seed(options, seed) for seed in options.seeds()]})

    def judged(name: str, metric: str, measure: str, *attacks: str) -> dict[str, Any]:
        scores = {
            arm: [fmean(seed[arm][measure][attack] for attack in attacks) for seed in rows["attacks"]]
            for arm in ("atop", "none", "restoring")
        }
        return claim(name, metric, scores["atop"], None, {"none": scores["none"], "weight 0": scores["restoring"]})

    parts = [
        judged("PGD through the purifier", AGREEMENT, "agreement", ADAPTIVE),
        judged("Three unseen attacks on the bare policy", AGREEMENT, "agreement", "PGD", "PGD, l2", "warp"),
        judged("Episodes under PGD on the bare policy", SUCCESS, "success", "PGD"),
        claim("Episodes with no attack", SUCCESS, [seed["atop"]["success"]["clean"] for seed in rows["attacks"]]),
    ]
    return result_of(parts, rows)


def _seed(options: Options, seed: int) -> dict[str, Any]:
    original, env, preset = rollhouse.load(POLICY), unseen_apartments(), configure("atop", {}).to_settings()
    share, first = preset["pretraining_share"], seed == options.seed
    start = fitted(
        "atop", options.runs / f"start-{seed}", seed, steps=round(share * preset["steps"]), pretraining_share=1.0
    )
    tuning = {"init": str(start), "steps": round((1 - share) * preset["steps"]), "pretraining_share": 0.0}
    variants: dict[str, dict[str, Any]] = {"atop": {}, "restoring": {"policy_weight": 0.0}}
    variants |= {"no-transform": {"transform": "none"}} if first else {}
    arms: dict[str, tuple[Any, list[str]]] = {"none": (original, [])} | {
        arm: (original, [f"atop:{fitted('atop', options.runs / f'{arm}-{seed}', seed, **tuning, **own)}"])
        for arm, own in variants.items()
    }
    if first:
        equal = {
            name: preset[name] for name in ("steps", "num_envs", "rollout_steps", "minibatch_size", "learning_rate")
        }
        hardened = fitted(
            "experiments.atop:Hardened", options.runs / "adversarial", seed, joint_share=1.0, scales=[1.0], **equal
        )
        arms["adversarial"] = rollhouse.load(hardened), []
    states, row, pictures = states_of(original, env, STATES, seed, every=3), {}, {}
    for arm, (policy, defence) in arms.items():
        attacks = ATTACKS | (
            {} if arm in ("atop", "restoring") else {ADAPTIVE: ["pgd"]}
        )  # with nothing random to average
        views = {name: shown_through(env, [*specs, *defence], policy, states, seed) for name, specs in attacks.items()}
        row[arm] = {
            "agreement": {name: agreement(policy, view, states) for name, view in views.items()},
            "success": {name: success(policy, [*specs, *defence], seed) for name, specs in PLAYED.items()},
        }
        busiest = int(states["obs.rgb"][:40].float().diff(dim=1).abs().flatten(1).mean(1).argmax())
        pictures[arm] = [view.obs["rgb"][busiest].clone() for view in views.values()]
    if first:
        save_sheet(options.runs / "atop.png", {"Attacked": pictures["none"], "Purified": pictures["atop"]}, [*ATTACKS])
    return row


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    seeds = result["rows"]["attacks"]
    columns = [("agreement", name) for name in ATTACKS] + [("success", name) for name in PLAYED]
    lines = [
        [label, *(f"{100 * fmean(s[arm][measure][name] for s in seeds if arm in s):.0f}" for measure, name in columns)]
        for arm, label in ARMS.items()
    ]
    header = ["Agreement, %", *ATTACKS, *(f"Success: {name}" for name in PLAYED)]
    return {"claims": claims_table(result), "attacks": markdown(header, lines)}
