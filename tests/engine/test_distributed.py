"""Two Gloo processes under the real torchrun, over loopback."""

import json
import signal

import checkout
import federations
import pipelines
import pytest
import torch
import under_torchrun
from launcher import torchrun
from quick_runs import STRIDE, arguments, assert_identical, latest, same_weights, saved_steps, train, untimed_metrics
from rehearsal import everything_stored
from safetensors.torch import load_file
from under_torchrun import COMPARED, PARALLEL, WHOLE_BATCH

import rollhouse
from rollhouse.engine import distributed
from rollhouse.errors import InputError
from rollhouse.runs.directory import Run


def each(agents):
    """`make test` takes one on-policy and one off-policy agent."""
    marked = [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("ppo", "hasac"))) for name in agents]
    return pytest.mark.parametrize("agent", marked)


@pytest.fixture(scope="module")
def agents(request):
    """Those that the selected tests name, so that the one launch trains no others."""
    own = (item for item in request.session.items if item.path == request.path and hasattr(item, "callspec"))
    named = {item.callspec.params.get("agent") for item in own}
    return [name for name in PARALLEL if name in named or name == "ppo"]


@pytest.fixture(scope="module")
def launched(agents, tmp_path_factory):
    root = tmp_path_factory.mktemp("torchrun")
    with torchrun(under_torchrun.__file__, root, *agents) as process:
        log = process.communicate(timeout=500)[1]
    assert process.returncode == 0, log
    return root / "machine-0", root / "machine-1", log


@pytest.fixture
def first(launched):
    return launched[0]


def codes(machine):
    return json.loads((machine / "codes.json").read_text())


def test_the_first_process_alone_touches_the_disk(launched):
    assert [path for path in launched[1].iterdir() if path.is_dir()] == []
    assert [(codes(machine)["repeated"], codes(machine)["init"]) for machine in launched[:2]] == [(0, 0), (0, 0)]
    assert_identical(launched[0] / "repeated", launched[0] / "unbroken/ppo")


@each(PARALLEL)
def test_replayed_graphs_talk_to_each_other_as_eager_code_does(agent, first):
    replayed, eager = (everything_stored(Run(first / "rehearsed" / f"{agent}-{graphs}")) for graphs in (True, False))
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


def test_the_others_wait_for_as_long_as_the_first_process_works_alone(first):
    assert codes(first)["timeout"] > 30  # days, where torch waits 30 minutes


def test_two_processes_on_one_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    monkeypatch.setattr(
        distributed.dist, "all_gather_object", lambda places, own: places.__setitem__(slice(2), [own] * 2)
    )
    with pytest.raises(InputError, match="would share a GPU"):
        distributed.require_own_gpu(torch.device("cuda", 0))


def test_weights_and_normalisers_stay_equal_across_processes(launched, agents):
    files = list(launched[0].glob("*.safetensors"))
    assert len(files) == len(COMPARED) + len(agents)
    for file in files:
        torch.testing.assert_close(load_file(file), load_file(launched[1] / file.name), rtol=0, atol=0)


@pytest.mark.parametrize("case", COMPARED)
def test_updates_equal_those_of_one_process(case, first, tmp_path):
    single, double = train(case, tmp_path, **WHOLE_BATCH), Run(first / "compared" / case.replace("/", "-"))
    assert len(latest(double).states) == 2
    torch.testing.assert_close(latest(double).policy, latest(single).policy, rtol=1e-5, atol=1e-5)
    assert untimed_metrics(double) == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in untimed_metrics(single)]


@pytest.mark.parametrize("case", federations.CASES)
def test_clients_in_processes_equal_clients_in_one_batch(case, first, tmp_path):
    single, double = federations.train(case, tmp_path), Run(first / "federated" / case)
    own = torch.cat([state["agent.own"] for state in latest(double).states])
    assert own.std(0).max() > 1e-3
    torch.testing.assert_close(own, latest(single).states[0]["agent.own"], rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(latest(double).policy, latest(single).policy, rtol=1e-6, atol=1e-6)
    assert double.metrics()[-1]["sent/bytes"] == single.metrics()[-1]["sent/bytes"] > 0


def test_the_hook_equals_error_feedback_over_both_processes_gradients(launched):
    expected, sent = federations.descend(hooked=False)
    for machine in launched[:2]:
        found = load_file(machine / "hooked.tensors")
        torch.testing.assert_close(found["weights"], expected)
        assert found["bytes"] == sent


def test_compressed_training_keeps_processes_equal_and_resumes_bit_for_bit(launched):
    weights = [load_file(machine / "compressed.tensors") for machine in launched[:2]]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert_identical(launched[0] / "compressed/resumed", launched[0] / "compressed/unbroken")
    assert not same_weights(*(latest(launched[0] / kind).policy for kind in ("compressed/unbroken", "unbroken/ppo")))


@each(PARALLEL)
def test_a_signal_to_one_process_stops_all_and_they_resume_bit_for_bit(agent, launched):
    for machine in launched[:2]:
        assert (codes(machine)[f"{agent} interrupted"], codes(machine)[f"{agent} resumed"]) == (130, 0)
    assert f"resumed/{agent} from step {3 * STRIDE}" in launched[2]
    assert_identical(launched[0] / "resumed" / agent, launched[0] / "unbroken" / agent)


@pytest.mark.parametrize("mistake", ["taken", "uneven", "no init", "bad evaluation", "not parallel"])
def test_a_mistake_stops_every_process(mistake, launched):
    assert [codes(machine)[mistake] for machine in launched[:2]] == [2, 2]
    assert not (launched[0] / "mistake").exists()


def test_a_lost_process_stops_the_other(launched):
    assert codes(launched[0])["abandoned"] == 1
    assert "error: process 0 lost touch" in launched[2]
    assert "Traceback" not in launched[2]
    assert saved_steps(launched[0] / "abandoned") == [2 * STRIDE, 0]


def test_resuming_needs_as_many_processes(first):
    with pytest.raises(InputError, match="trained by 2 process"):
        rollhouse.resume(first / "init", 10 * STRIDE)


@pytest.mark.slow
def test_the_script_saves_when_torchrun_is_terminated(tmp_path):
    with torchrun(checkout.ROOT / "scripts/train.py", *arguments("ppo", tmp_path, steps=10**9)) as process:
        assert any("steps/s" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        log = process.communicate(timeout=100)[1]
    checkpoint = latest(tmp_path)
    assert f"stopped at step {checkpoint.step:,};" in log
    assert len(checkpoint.states) == 2
    assert len(list(tmp_path.glob("events.*"))) == 1


def test_a_stray_world_size_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(InputError, match="WORLD_SIZE is set without RANK"):
        train("ppo", tmp_path)


@pytest.mark.parametrize("schedule", pipelines.CASES)
def test_a_pipeline_learns_what_one_process_does(schedule, first, tmp_path):
    single, double = pipelines.trained(schedule, tmp_path), Run(first / "pipelined" / schedule)
    torch.testing.assert_close(latest(double).policy, latest(single).policy, rtol=1e-4, atol=3e-5)
    for name in ("loss/policy", "loss/value"):
        assert double.metrics()[-1][name] == pytest.approx(single.metrics()[-1][name], rel=1e-3, abs=1e-5)
    assert (double.metrics()[-1]["pipeline/redone"] > 0) == (schedule == "zb-h2")


def test_a_resumed_pipeline_equals_an_unbroken_one(first):
    assert_identical(first / "pipelined/resumed", first / "pipelined/zb-h2")


def test_post_validation_puts_right_a_forced_clip_and_a_forced_nan(first):
    weights = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.AdamW([weights], pipelines.RATE, weight_decay=0.1)
    for gradient in pipelines.GRADIENTS:
        weights.grad = torch.tensor(gradient)
        if torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            optimizer.step()
    found = load_file(first / "forced.pipeline")
    torch.testing.assert_close(found["weights"], weights.detach())
    assert found["redone"] == 3
