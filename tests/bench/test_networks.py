"""The study of networks: the architectures, what is not measured, energy, and the records."""

import json
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from keras_models import tensorflow
from typer.testing import CliRunner

from warpsmith.base.errors import Unsupported
from warpsmith.bench import suite
from warpsmith.bench.networks import architectures, energy, in_pytorch, study
from warpsmith.bench.networks.records import GRAPH, NETWORKS, OURS, PYTORCH, XLA, Networks, Sizes
from warpsmith.bench.records import BenchReport, Settings
from warpsmith.bench.studies import STUDIES, Asked
from warpsmith.cli import app

CPU = torch.device("cpu")
SMALL = Settings("cpu", (), ("warpsmith",), small=True, seconds=0.05)
TINY = Networks(Sizes(batch=3, side=32, width=2))
NARROW = study.plan(SMALL, Asked())


def test_the_networks_have_their_known_sizes():
    def weights(network):
        with torch.device("meta"):
            nets = architectures.parts(in_pytorch, network, Sizes(), True)
        return [sum(weight.numel() for weight in net.parameters()) for net in nets]

    dense = (512 + 1) * 4096 + 4097 * 4096 + 4097 * 10
    assert weights("VGG16") == [14_714_688 + dense]
    assert weights("ResNet18") == [11_173_962]
    assert weights("Conv6") == [2_262_602]
    assert weights("CycleGAN") == [7_837_699, 7_837_699, 2_764_737, 2_764_737]


@pytest.mark.parametrize("network", ["Conv6", "CycleGAN"])
def test_a_training_step_moves_every_part(network):
    steps = in_pytorch.Steps(TINY, network, True, CPU, [PYTORCH])
    before = [next(net.parameters()).clone() for net in steps.nets]
    first, second = (steps.calls[PYTORCH]() for _ in range(2))
    assert sum(second) < sum(first)
    assert not any(torch.equal(next(net.parameters()), old) for net, old in zip(steps.nets, before))


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_both_frameworks_compute_the_same(network):
    _, keras = tensorflow()
    from warpsmith.bench.networks import in_keras

    ours = in_pytorch.Steps(NARROW, network, True, CPU, [PYTORCH])
    theirs = in_keras.Steps(NARROW, network, True, CPU, [])
    for net, twin in zip(ours.nets, theirs.nets, strict=True):
        # Keras lists layers by their depth, and numbers them as they were made.
        made = sorted(twin.layers, key=lambda layer: (len(layer.name), layer.name))
        for kind, kinds in (
            (torch.nn.Conv2d, keras.layers.Conv2D),
            (torch.nn.ConvTranspose2d, keras.layers.Conv2DTranspose),
            (torch.nn.Linear, keras.layers.Dense),
            (torch.nn.BatchNorm2d, keras.layers.BatchNormalization),
        ):
            modules = [module for module in net.modules() if type(module) is kind]
            for module, layer in zip(modules, [x for x in made if type(x) is kinds], strict=True):
                values = [x for x in module.state_dict().values() if x.ndim]
                for value in (x for x in values if x.ndim == 1):
                    value.uniform_(0.1, 0.5)
                order = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
                layer.set_weights([x.permute(order[x.ndim]).numpy() for x in values])
    with torch.no_grad():
        result = ours.nets[0].eval()(ours.data[0])
    result = result.permute(0, 2, 3, 1) if result.ndim == 4 else result
    np.testing.assert_allclose(result, theirs.infer(*theirs.data), rtol=1e-3, atol=1e-4)
    ours.whole.train()
    for _ in range(1 if network == "CycleGAN" else 2):  # the second has Adam's update in it
        np.testing.assert_allclose(ours.calls[PYTORCH](), theirs.train(*theirs.data), rtol=2e-3)


def test_what_cannot_run_is_marked_with_its_reason(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    gpu = Settings("cuda", (), ("warpsmith",))
    planned = suite.select(["networks"], gpu, asked=Asked(device=True)).studies["networks"]
    waiting = {(c.device, c.contender) for c in planned.cells if c.reason == type(c).reason}
    assert waiting == {("cuda", PYTORCH)} and len(planned.cells) == 4 * 2 * 2 * 3
    page = STUDIES["networks"].markdown(planned)
    assert "GPU for TensorFlow, TensorFlow+XLA: TensorFlow is not installed" in page
    assert "CPU for PyTorch, TensorFlow, TensorFlow+XLA: only --device cuda" in page
    both = study.plan(gpu, Asked(plans=True))
    assert both.cell("Conv6", True, "cpu", OURS).reason == type(both.cells[0]).reason


def test_power_is_taken_between_the_counters_steps():
    # 300 W, in a counter that moves every 0.1 s and is read every 0.01 s.
    readings = [(30.0 * ((n + 7) // 10), n / 100) for n in range(35)]
    assert energy.power(readings) == pytest.approx(300)
    with pytest.raises(Unsupported, match="did not move"):
        energy.power(readings[:10])


def test_energy_is_power_times_a_calls_time(monkeypatch):
    monkeypatch.setattr(energy, "SECONDS", 0.2)
    monkeypatch.setattr(energy, "_MOST_BATCHES", 1)
    monkeypatch.setattr(energy, "power", lambda readings: 250.0 * bool(readings))
    monkeypatch.setattr(energy, "time_once", lambda run, device: (run(), 400.0))
    calls = []
    found = energy.measure(lambda: calls.append(time.sleep(0.02)), 20, CPU, time.perf_counter)
    assert len(calls) == 10 and found == (250, 250 * 0.04)


def test_the_calls_go_on_until_a_slow_counter_has_moved(monkeypatch):
    monkeypatch.setattr(energy, "SECONDS", 0.0)
    calls, read = [], threading.Event()

    def counter():
        joules = len(calls) // 2
        read.set()
        return joules

    def call():
        calls.append(None)
        for _ in range(3):  # so that a reading which began after this call has been kept
            read.clear()
            assert read.wait(30)

    watts, _ = energy.measure(call, 1, CPU, counter)
    assert len(calls) == 6 and watts > 0
    with pytest.raises(Unsupported, match="did not move"):
        energy.measure(lambda: None, 1, CPU, lambda: 0.0)


def test_the_counter_is_that_of_pytorchs_gpu(monkeypatch):
    counters = {"GPU-1234": 5500}
    nvml = types.SimpleNamespace(
        NVMLError=KeyError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=str,
        nvmlDeviceGetTotalEnergyConsumption=counters.__getitem__,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda n: types.SimpleNamespace(uuid=n)
    )
    assert energy.counter(1234)() == 5.5
    with pytest.raises(Unsupported, match="no energy counter"):
        energy.counter(99)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(Unsupported, match="nvidia-ml-py"):
        energy.counter(1234)


def test_a_saved_study_is_shown_again(tmp_path):
    planned, path = study.plan(SMALL, Asked()), tmp_path / "networks.json"
    for device, contender, ms in (("cpu", PYTORCH, 90.0), ("cpu", XLA, 60.0), ("cuda", XLA, 2.0)):
        cell = planned.cell("VGG16", True, device, contender)
        cell.ms, cell.reason, cell.joules = ms, None, 0.75 if device == "cuda" else None
    report = BenchReport("cpu", {}, SMALL, studies={"networks": planned})
    path.write_text(report.to_json())
    assert BenchReport.read(path) == report
    shown = CliRunner().invoke(app, ["bench", "--from", str(path)], env={"COLUMNS": "200"})
    assert shown.exit_code == 0
    assert all(words in shown.output for words in ("1.50x", "30.00x", "0.750", "not measured"))
    planned.cells[0].failed = True
    path.write_text(report.to_json())
    assert CliRunner().invoke(app, ["bench", "--from", str(path)]).exit_code == 1


@pytest.mark.slow
def test_one_network_from_the_command_line(monkeypatch):
    tensorflow()
    monkeypatch.setattr(study, "NETWORKS", ("Conv6",))
    flags = ["--small", "--seconds", "0.05", "--json", "--device", "cpu"]
    result = CliRunner().invoke(app, ["bench", "networks", *flags])
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)["studies"]["networks"]
    timed = {(c["contender"], c["training"]): c for c in found["cells"] if c["ms"]}
    assert set(timed) == {(name, mode) for name in (PYTORCH, GRAPH, XLA) for mode in (True, False)}
    weights = 4 * sum(x.numel() for x in architectures.conv6(in_pytorch, 16).parameters())
    assert all(c["peak_bytes"] >= weights * (1 + 2 * c["training"]) for c in timed.values())
    assert "tensorflow" in found["versions"]


@pytest.mark.slow
def test_warpsmiths_plan_takes_the_same_step():
    planned = Networks(TINY.sizes, plans=("warpsmith",))
    losses = [
        in_pytorch.Steps(planned, "Conv6", True, CPU, [name]).calls[name]()
        for name in (PYTORCH, OURS)
    ]
    torch.testing.assert_close(*losses)


@pytest.mark.gpu
def test_a_gpus_energy_is_plausible():
    pytest.importorskip("pynvml")
    device, x = torch.device("cuda"), torch.randn(4096, 4096, device="cuda")
    torch.mm(x, x)  # loads cuBLAS
    watts, joules = energy.measure(lambda: x @ x, 2.5, device, energy.counter(device))
    assert 20 < watts < 1500 and 0 < joules < 100
