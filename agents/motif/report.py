"""What the report shows of a Motif run: which captions are rewarded, and what the policy does about it."""

from collections.abc import Iterable

from rollhouse.agents.motif.steps import CaptionCounter, shown
from rollhouse.engine.agent import Policy
from rollhouse.engine.report_section import ReportSection
from rollhouse.envs.wrappers.motif import MotifReward
from rollhouse.training.evaluator import run_episodes, spread_tasks

ROWS = 12


def caption_tables(env: MotifReward, policy: Policy) -> list[ReportSection]:
    """Tables of the captions that `policy` was rewarded for, and of the best and worst ranked ones."""
    model, weight, episodes = env.model, env.terms.intrinsic_weight, env.num_envs
    counter = CaptionCounter(env, env.terms.caption_key)
    run_episodes(env, policy, episodes, greedy=False, callbacks=[counter], tasks=spread_tasks(env, episodes))

    def ranking(captions: Iterable[tuple[str, float]]) -> list[list[str]]:
        return [[shown(text), f"{z:.2f}", f"{weight * z * (z > env.threshold):.3f}"] for text, z in captions]

    total, ranked = sum(counter.rewards.values()), list(model.captions.items())
    rows = min(ROWS, (len(ranked) + 1) // 2)
    exploited = [
        [
            shown(text),
            f"{counter.counts[text] / episodes:.1f}",
            f"{weight * reward / episodes:.3f}",
            f"{reward / total:.0%}",
            "yes" if text in model.captions else "no",
        ]
        for text, reward in sorted(counter.rewards.items(), key=lambda entry: -entry[1])[:ROWS]
    ]
    labels = " ".join(f"{name.title()}: {model.about[name]}" for name in ("goal", "judge") if name in model.about)
    header = ("Caption", "z", "Reward, the first time in an episode")
    return [
        ReportSection(
            "What the agent exploited",
            f"In {episodes} episodes with sampled actions, {len(counter.rewards):,} captions earned "
            f"{weight * total / episodes:.3f} an episode in all. One that was not among the labelled captions is "
            "rewarded for its similarity to them.",
            ("Caption", "Times an episode", "Reward an episode", "Share", "Labelled"),
            exploited,
        ),
        ReportSection(
            "Most rewarded captions",
            f"Of the {len(ranked):,} that the reward model was fitted to. {labels}",
            header,
            ranking(ranked[:rows]),
        ),
        ReportSection(
            "Least rewarded captions",
            f"A caption earns nothing unless its z is above {env.threshold:.2f}.",
            header,
            ranking(ranked[: -rows - 1 : -1]),
        ),
    ]
