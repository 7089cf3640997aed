import math

import pytest
import torch
from gymnasium import spaces
from known_envs import Signal
from learners import assert_learning_sees_what_acting_saw, learn, learner, record_acting, sharpen
from tiny_models import WIDTH, tiny_model
from toy_envs import Corridor, Relay

import rollhouse
from rollhouse.agents.bc.agent import BC
from rollhouse.agents.llarp.agent import LLaRP
from rollhouse.agents.llarp.policy import LanguageModelPolicy
from rollhouse.agents.ppo.agent import PPO
from rollhouse.api.config import configure
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import section
from rollhouse.engine.text import Utf8Text, encode_text
from rollhouse.errors import InputError
from rollhouse.training.evaluator import run_episodes, summarise

SYMBOLIC = {"rgb": False, "symbolic": True, "split": "validation"}
SPEC = EnvSpec(spaces.Dict(say=Utf8Text(32), see=spaces.Box(-9, 9, (3,))), spaces.Discrete(70))


def settings(kind="llama", **changes):
    small = {"adapter_size": 16, "hidden_sizes": (16, 16), "epochs": 1}
    return {"policy": "llarp", "language_model": tiny_model(kind), **small, **changes}


def build(kind="llama", **changes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return PPO.build_policy(PPO.Config.from_settings(settings(kind, **changes)), SPEC)


def outputs(policy, texts, seen, first=None, capacity=32):
    """The logits of `[T, B]` steps in one uncached pass. `texts` has one per env, or one per step and env."""
    steps, rows = seen.shape[:2]
    say = torch.from_numpy(encode_text(texts, capacity)).view(-1, rows, capacity).expand(steps, -1, -1)
    first = torch.zeros(steps, rows, dtype=torch.bool) if first is None else first
    return policy({"numbers": seen, "text0": say}, policy.initial_memory(rows, seen.device), first)[0]


def noise(*shape):
    return torch.randn(*shape, 3, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2"])
def test_packing_changes_nothing_of_what_the_model_computes(kind):
    from transformers import AutoModel

    policy, seen, texts = (
        build(kind, language_layers=2, normalize_observations=False),
        noise(9, 2),
        ["go", "a longer one"],
    )
    sharpen(policy)
    reference = AutoModel.from_pretrained(tiny_model(kind), num_hidden_layers=2, attn_implementation="eager",
        **({"layer_types": ["sliding_attention", "full_attention"]} if kind == "gemma2" else {}))  # fmt: skip
    for row, text in enumerate(texts):
        ids = torch.tensor([1, *policy.backbone.tokenizer(text, add_special_tokens=False).input_ids])
        tokens = torch.cat([reference.get_input_embeddings()(ids), policy.adapter(seen[:, row])])
        expected = policy.actor(policy.trunk(reference(inputs_embeds=tokens[None]).last_hidden_state[0, len(ids) :]))
        torch.testing.assert_close(outputs(policy, texts, seen)[:, row], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"context_steps": 5},
        {"lora_rank": 2},
        {"language_from_scratch": True},
        {"kind": "mistral"},
        {"skip_connections": True, "optimizer": "soap"},
    ],
)
def test_cached_steps_equal_the_uncached_pass_across_updates(options):
    """With staggered resets, whole 32-step episodes, and episodes that span rollouts. So the first ratio is 1."""
    env = rollhouse.make("LangRearrange-v0", 4, "cpu", **SYMBOLIC)
    agent, collector = learner(PPO, env, rollout_steps=13, learning_rate=1e-2, **settings(**options))
    env._clock["elapsed"] += torch.tensor([0, 25, 9, 17])
    sharpen(agent.policy)
    record_acting(agent)
    longest = 0
    for update in range(3):
        rollout = collector.collect()
        assert_learning_sees_what_acting_saw(agent, rollout, 1e-4)
        longest = max(longest, rollout["elapsed"].max())
        agent.update(rollout, update)
    assert longest == 31 and (rollout["elapsed"][0] > 0).any()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_update_changes_the_trained_parts_and_only_those(lora_rank):
    eyes = {"vision": "pretrained:rearrange-eyes", "lora_rank": lora_rank, "epochs": 2}
    env = rollhouse.make("LangRearrange-v0", 2, "cpu", split="validation")
    agent, collector = learner(PPO, env, **settings(**eyes))
    policy = agent.policy
    frozen = [*policy.backbone.holder.model.parameters(), *policy.encoder.vision.parameters()]
    trained = [weights for weights in policy.parameters() if weights.requires_grad]
    before = [weights.clone() for weights in frozen + trained]
    learn(agent, collector, 1)
    assert all(now.equal(then) and now.grad is None for now, then in zip(frozen, before, strict=False))
    assert sum(not now.equal(then) for now, then in zip(trained, before[len(frozen) :], strict=True)) == len(trained)
    assert agent.optimizer.state_dict()["mean"].numel() == sum(weights.numel() for weights in trained)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_skip_connections_give_the_heads_what_each_layer_attends_to(kind):
    policy, attended, read = build(kind, skip_connections=True, normalize_observations=False), [], []
    for name, module in policy.backbone.holder.model.named_modules():
        if name.endswith(("o_proj", "attn.c_proj")):
            module.register_forward_pre_hook(lambda _, inputs: attended.append(inputs[0][0]))
    policy.trunk[0].register_forward_pre_hook(lambda layer, inputs: read.extend(inputs[0][:, 0].split(layer.sizes, -1)))
    outputs(policy, ["go left"], seen := noise(5, 1))
    _, *taps, features = read
    torch.testing.assert_close(taps, [torch.nn.functional.layer_norm(t, t.shape[1:]) for t in attended[-3:]])
    torch.testing.assert_close(features / features.norm(), seen[:, 0] / seen.norm())


def test_the_adapters_rate_scales_its_steps_and_not_its_start():
    starts, moves = [], []
    for rate in (1.0, 0.25):
        agent, collector = learner(
            BC, Corridor(4), updates=1, **{k: v for k, v in settings(adapter_rate=rate).items() if k != "epochs"}
        )
        layer = agent.policy.adapter[0]
        starts.append(layer(probe := torch.ones(layer.in_features)))
        learn(agent, collector, 1)
        moves.append(layer(probe) - starts[-1])
    torch.testing.assert_close(starts[0], starts[1])
    assert (moves[1].norm() / moves[0].norm()).item() == pytest.approx(0.25, rel=0.05)


@pytest.mark.parametrize(("training", "distinct"), [(False, 4), (True, 1)])
def test_avoiding_repeats_applies_to_one_view_in_one_episode_outside_training(training, distinct):
    policy = build(avoid_repeats=True, normalize_observations=False).train(training)
    policy.actor.bias.data[:4] = torch.tensor([4.0, 3, 2, 1])
    memory, say = policy.initial_memory(1, torch.device("cpu")), torch.from_numpy(encode_text(["go"], 32))

    def act(seen):
        nonlocal memory
        with torch.no_grad():
            logits, _, memory = policy({"numbers": torch.full((1, 3), seen), "text0": say}, memory)
        memory = policy.decide(choice := logits.argmax(1, keepdim=True), memory, {}).memory
        return int(choice)

    assert {act(0.0) for _ in range(4)} == set(range(distinct))
    assert act(1.0) == 0
    memory = policy.forget(memory, torch.tensor([True]))
    assert act(0.0) == 0


def test_outputs_depend_on_the_instruction_and_on_the_past_alone():
    policy, seen = build(), noise(6, 1)
    sharpen(policy)
    base, altered = outputs(policy, ["go left"], seen), seen.clone()
    altered[3] += 1
    differs = ((outputs(policy, ["go left"], altered) - base).abs().amax((1, 2)) > 1e-5).tolist()
    assert differs == [False] * 3 + [True] * 3
    assert ((outputs(policy, ["go home"], seen) - base).abs().amax((1, 2)) > 1e-4).all()


def test_outputs_ignore_earlier_episodes_other_envs_and_padding():
    policy, seen = build(), noise(9, 3)
    sharpen(policy)
    alone = outputs(policy, ["go"], seen[4:, :1])
    first = torch.zeros(9, 3, dtype=torch.bool)
    first[4, 0] = first[2, 1] = True
    together = outputs(policy, ["go", "a much longer instruction", ""], seen, first, capacity=64)
    torch.testing.assert_close(together[4:, :1], alone, atol=1e-5, rtol=1e-5)


def test_a_new_instruction_opens_a_new_window():
    policy, seen = build(), noise(4, 1)
    sharpen(policy)
    changing = outputs(policy, ["up", "up", "down", "down"], seen)
    torch.testing.assert_close(changing[2:], outputs(policy, ["down"], seen[2:]), atol=1e-5, rtol=1e-5)


def test_the_model_sees_each_real_step_once_an_epoch_and_each_prefix_once():
    agent, collector = learner(PPO, Corridor(8), minibatch_size=16, **settings())
    collector.collect()
    tokens = []
    layer = agent.policy.backbone.holder.model.layers[0]
    layer.register_forward_pre_hook(lambda _, inputs: tokens.append((inputs[0].shape[1], torch.is_grad_enabled())))
    rollout = collector.collect()
    context = int(rollout.first_memory["length"].sum())
    prefixes = sum(len(order) + 1 for order in ("go left", "nach rechts, bitte schön", "左へ"))
    assert sum(count for count, _ in tokens) == 64 + context + prefixes + int(rollout["truncated"].sum())

    scored, score = [], agent._score
    agent._score = lambda batch, *rest: (
        scored.append(batch["choice"].numel() * torch.is_grad_enabled()) or score(batch, *rest)
    )
    agent.update(rollout, 0)
    assert context > 0 and sum(scored) == 64
    assert sum(count for count, learning in tokens if learning) == 64 + context


def test_asking_for_a_value_changes_no_later_logits():
    runs = []
    for asking in (False, True):
        agent, collector = learner(PPO, Corridor(4), rollout_steps=3, **settings())
        rollout = collector.collect()
        if asking:
            with torch.no_grad():
                agent._bootstrap_values(Corridor(4, seed=9).reset().obs, rollout.last_memory)
        with torch.no_grad():
            runs.append(agent.policy(agent.policy.prepare(rollout.last_step.obs, {}), rollout.last_memory)[0])
    torch.testing.assert_close(*runs)


def test_the_buffer_keeps_visual_features_and_no_pixels():
    env = rollhouse.make("LangRearrange-v0", 2, "cpu", split="validation")
    agent, collector = learner(PPO, env, rollout_steps=1, **settings(vision="pretrained:rearrange-eyes"))
    frames = collector._step.obs["rgb"].clone()
    inputs = section("input", collector.collect().fields)
    assert inputs.keys() == {"features", "text0"}
    assert inputs["features"][0].equal(agent.policy.encoder.vision(frames))


def test_the_initial_policy_is_uniform():
    policy = build(hidden_sizes=(512, 512))
    _, entropy = policy.head.score(outputs(policy, ["go"], noise(8, 1)), None, torch.zeros(8, 1, 1, dtype=torch.int64))
    assert (entropy - math.log(70)).abs().max() < 0.01


def test_the_paper_preset_trains_as_many_parameters_as_the_paper():
    config = configure("llarp", {"env": "LangRearrange-v0"}, "paper")
    backbone = torch.nn.Module()
    backbone.width, backbone.output_sizes, backbone.taps = 4096, [4096], config.network.skip_connections
    spec = EnvSpec(spaces.Box(0, 1, (768,)), spaces.Discrete(70))
    policy = LanguageModelPolicy(spec, backbone, None, False, config.hidden_sizes, config.network)
    assert sum(weights.numel() for weights in policy.parameters()) == 22_329_927


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"language_from_scratch": True}])
def test_a_checkpoint_holds_the_trained_parts_and_reproduces_the_logits(tmp_path, options):
    small = {"steps": 32, "num_envs": 4, "rollout_steps": 8, "eval_episodes": 0, "language_layers": 2}
    run = rollhouse.train("llarp", "toy_envs:Corridor", out=tmp_path, progress=False, **settings(**small, **options))
    stored = run.checkpoints.read("step").policy
    assert any("holder" in name for name in stored) == ("language_from_scratch" in options)
    assert run.settings["language_model"] == tiny_model()
    networks, obs = [rollhouse.load(run).network for _ in range(2)], Corridor(4).reset().obs
    first, second = (net(net.prepare(obs, {}), net.initial_memory(4, obs["cell"].device))[0] for net in networks)
    assert first.equal(second)
    torch.testing.assert_close(networks[0].state_dict(), stored, rtol=0, atol=0)


@pytest.mark.parametrize("agent_class", [PPO, BC])
def test_either_learner_teaches_it_to_remember(agent_class):
    options = settings(
        hidden_sizes=(32,), learning_rate=5e-3, language_layers=1, normalize_observations=False, epochs=3
    )
    if agent_class is BC:
        options = {name: value for name, value in options.items() if name != "epochs"} | {"updates": 10}
    agent, collector = learner(agent_class, Signal(32, sign="binary", delay=1), minibatch_size=128, **options)
    learn(agent, collector, 12)
    assert summarise(run_episodes(Signal(10, sign="binary", delay=1), agent.policy, 40))["success_rate"] == 1


def test_imitates_first_and_then_runs_ppo():
    agent, collector = learner(LLaRP, Corridor(4), imitation_steps=64, updates=1, **settings())
    logged = [agent.update(collector.collect(), steps) for steps in (0, 32, 64)]
    assert ["loss/imitation" in row for row in logged] == [True, True, False]
    assert "loss/policy" in logged[2]


def test_runs_in_bfloat16_with_float32_trained_parts():
    agent, collector = learner(PPO, Corridor(2), **settings(dtype="bfloat16", lora_rank=2))
    assert learn(agent, collector, 2)["loss/gradient"].isfinite()
    assert agent.policy.backbone.holder.model.dtype == torch.bfloat16
    assert {weights.dtype for weights in agent.policy.parameters()} == {torch.float32}


def test_runs_on_the_real_model_and_dinov2():
    real = {"language_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "vision": "facebook/dinov2-small"}
    agent, collector = learner(PPO, Corridor(2), rollout_steps=3, **settings(language_layers=2, **real))
    sharpen(agent.policy)
    record_acting(agent)
    assert_learning_sees_what_acting_saw(agent, collector.collect(), 1e-3)
    assert not any(name.startswith(("backbone", "encoder.vision")) for name in agent.policy.state_dict())


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match="has 3 layers"):
        build(language_layers=4)
    with pytest.raises(InputError, match="not a causal language model"):
        build("t5")
    with pytest.raises(InputError, match="not a causal language model"):
        build("bert")
    with pytest.raises(InputError, match="cannot load the model"):
        build(language_model=str(tmp_path))
    with pytest.raises(InputError, match="needs a language_model"):
        build(language_model="")
    with pytest.raises(InputError, match="for one agent"):
        learner(PPO, Relay(2), **settings())
    assert build().backbone.width == WIDTH
