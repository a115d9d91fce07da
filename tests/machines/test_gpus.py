"""Exclusive-process mode, MIG, ROCm and a script's own choice of GPU, against mocks."""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
import yaml

from gradcheck_cli.build import nvrtc
from gradcheck_cli.capture.routes import WorkerRoute
from gradcheck_cli.checks.memory.probes.pages import CannotGuard, pages_for
from gradcheck_cli.checks.survey.check import TakeSurvey
from gradcheck_cli.isolation.exclusive import ExclusiveGpu, exclusive_gpus
from gradcheck_cli.isolation.messages import DescribeMachine, Failure, Machine, Point
from gradcheck_cli.isolation.op_workers import VacateGpu
from gradcheck_cli.native import sanitizer
from gradcheck_cli.ops.generators import save_generators
from gradcheck_cli.results.model import Finding
from gradcheck_cli.session import Session, devices, runner
from gradcheck_cli.spec import Overrides, load_specs
from gradcheck_cli.system import environment
from gradcheck_cli.workers import worker
from tests.docs.pages import ROOT

# A lock that lasts as long as its process stands for the one context.
NEEDS_THE_CONTEXT = """
import fcntl, functools

@functools.cache
def context():
    file = open(__file__ + ".context", "w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        open(__file__ + ".refused", "w").close()
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable") from None
    return file

def right(x):
    context()
    return x.sin()

def wrong(x):
    return right(x) + x.detach()
"""
# Device 1 is in exclusive-process mode, 2 is prohibited, and 3 gives an error.
DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int* device, int index) { *device = 10 + index; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    int modes[] = {0, 3, 2, 3};
    *value = attribute == 20 ? modes[device - 10] : 0;
    return device == 13;
}
"""
CHOOSES_ITS_GPU = """
import os, threading
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[1]
import torch

x = torch.ones(2, dtype=torch.float64, device="{device}", requires_grad=True)
torch.autograd.gradcheck(torch.sin, x)
lock = threading.Lock()  # which cannot be pickled, so that workers run this script again
torch.autograd.gradcheck(lambda x: x.cos() if lock else x, x)
"""
# Notes what the driver would see if it started where a worker takes up its op.
SPY = """
import os, sys
def note(event, arguments):
    is_worker = "gradcheck_cli.workers.fork_server" in sys.modules
    if event == "open" and str(arguments[0]).endswith("/output") and is_worker:
        with open({log!r}, "a") as log:
            print(os.environ["CUDA_VISIBLE_DEVICES"], file=log)
sys.addaudithook(note)
"""


@pytest.fixture(scope="module")
def session():
    with closing(Session(jobs=2)) as session:
        yield session


@pytest.fixture
def plans(tmp_path):
    def load(*ops, **defaults):
        spec = {"defaults": {"repeats": 1, **defaults}, "ops": list(ops)}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
        return load_specs([tmp_path / "spec.yaml"], Overrides())

    return load


@pytest.fixture
def sharing(session, plans, tmp_path, monkeypatch):
    """Two ops on a CPU that stands in for an exclusive GPU."""
    gpu = ExclusiveGpu()
    monkeypatch.setattr(session, "_exclusive_gpu", lambda device: gpu)
    (tmp_path / "ops.py").write_text(NEEDS_THE_CONTEXT)
    ops = ({"name": name, "target": f"ops.py:{name}"} for name in ("right", "wrong"))
    return plans(*ops, device="cpu", inputs=[{"shape": [2]}])


def test_the_driver_is_asked_for_each_gpus_mode(tmp_path, monkeypatch):
    library = tmp_path / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=DRIVER, text=True, check=True)
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(library))
    assert exclusive_gpus(4) == {1}
    library = tmp_path / "absent.so"
    assert exclusive_gpus(4) == set()


def test_only_the_exclusive_gpu_gets_one_worker_at_a_time(session, plans, monkeypatch):
    machine = Machine("2", ("A", "B"), 2**30, frozenset({1}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "mock")
    monkeypatch.setattr(runner.OpWorkers, "ask", lambda *_: machine)
    (plan,) = plans({"name": "conv", "kernel": "conv"})
    groups = [type(session._workers_for(plan, device)).__name__ for device in ("cpu", "cuda", "cuda:1")]
    assert groups == ["OpWorkers", "OpWorkers", "ExclusiveGpuWorkers"]


def test_an_exclusive_gpu_has_one_worker_at_a_time(session, sharing, tmp_path):
    troubles, route = [], WorkerRoute(session, sharing[0].source)
    # A captured call is compared with its copy in this way, while its own workers are busy.
    run = session.run(sharing, lambda result: troubles.append(route.trouble(sharing[0], warm=False)))
    assert [op.verdict for op in run.ops] == ["pass", "wrong-gradient"]
    assert "memory" in run.ops[0].checked
    assert troubles and not any(troubles)
    assert not (tmp_path / "ops.py.refused").exists()


def test_the_gpu_is_vacated_for_the_sanitizer_and_a_holder_is_named(session, sharing, tmp_path):
    with closing(session._workers_for(sharing[0], "cpu")) as workers:
        assert not isinstance(workers.ask(TakeSurvey(Point(1, "float64", 0))), Failure)
        workers.ask(VacateGpu())
        here = {"__file__": str(tmp_path / "ops.py")}
        exec(NEEDS_THE_CONTEXT, here)
        with here["context"]():
            (result,) = session.run(sharing[:1]).ops
    assert (result.verdict, result.defect) == ("error", None)
    assert "exclusive-process mode" in result.notes[-1]


def test_under_mig_only_the_slice_that_cuda_opens_is_listed(monkeypatch):
    slices = [SimpleNamespace(name="A100 MIG 1g.5gb", total_memory=5 * 2**30)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # as NVML counts cards
    monkeypatch.setattr(torch.cuda, "default_generators", (torch.Generator(),))
    monkeypatch.setattr(torch.cuda, "get_device_properties", slices.__getitem__)
    machine = worker._describe_machine(None, DescribeMachine())
    assert machine.gpus == ("A100 MIG 1g.5gb",)
    assert devices.jobs_per_gpu(machine) == 1
    assert save_generators()


def test_a_report_names_the_gpus_that_were_used():
    machine = Machine("2", ("A", "B", "B"), 0)
    assert devices.name_devices(["cpu", "cuda:2", "cuda:1"], machine) == "cuda (B)"
    assert devices.name_devices(["cuda:1", "cuda"], machine) == "cuda (A, B)"
    assert devices.name_devices(["cpu"], machine) == "cpu"


@pytest.fixture
def torch_built_for(tmp_path, monkeypatch):
    def pretend(cuda=None, hip=None):
        (tmp_path / "version.py").write_text(
            f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"
        )
        monkeypatch.setattr(torch.__spec__, "origin", str(tmp_path / "__init__.py"))
        monkeypatch.setattr(torch.version, "hip", hip)

    return pretend


def test_the_toolkit_is_read_without_importing_torch():
    expected = "rocm" if torch.version.hip else torch.version.cuda and f"cuda{torch.version.cuda[:2]}"
    assert environment.torch_toolkit() == expected


@pytest.mark.parametrize(
    ("cuda", "bindings", "wheel"),
    [("12.1", "cuda-bindings==12.*", "api-cu12"), ("13.0", "cuda-bindings==13.*", "api")],
)
def test_advice_on_installing_suits_torchs_cuda(torch_built_for, monkeypatch, cuda, bindings, wheel):
    torch_built_for(cuda=cuda)
    monkeypatch.setattr(sanitizer, "find_sanitizer", lambda: None)
    assert nvrtc.install_bindings() == f"pip install '{bindings}'"
    found = sanitizer.with_kernel_line(Finding("memory", "crash", True, "", []), None, None, 1)
    assert found.evidence[-1].endswith(f"pip install nvidia-cuda-sanitizer-{wheel}")


def test_rocm_is_told_what_it_lacks_and_runs_the_rest(torch_built_for, session, plans, monkeypatch):
    torch_built_for(hip="6.4.4")
    auto, on_gpu = plans(
        {"name": "auto", "kernel": "conv"}, {"name": "gpu", "kernel": "conv", "device": "cuda"}
    )
    (own,) = plans({"name": "own", "target": "torch:sin", "inputs": [{"shape": [2]}]})
    monkeypatch.setattr(session, "_describe_machine", lambda **_: Machine("2", ("MI300X",), 2**36))
    monkeypatch.setattr(
        runner,
        "investigate",
        lambda plan, workers, device, *_: SimpleNamespace(device=device, notes=plan.notes, findings=[]),
    )
    moved, skipped, kept = session.run([auto, on_gpu, own]).ops
    assert (moved.device, skipped.verdict, kept.device) == ("cpu", "skipped", "cuda")
    assert "ROCm" in moved.notes[-1] and "ROCm" in skipped.notes[-1]
    found = sanitizer.with_kernel_line(Finding("memory", "crash", True, "", []), None, None, 1)
    assert "not available on ROCm" in found.evidence[-1]
    with pytest.raises(CannotGuard, match="not available on ROCm"):
        pages_for(torch.device("cuda:0"))


def watch(folder, device, **variables):
    path = [folder / "spy", ROOT, os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, path)))
    (folder / "script.py").write_text(CHOOSES_ITS_GPU.format(device=device))
    command = [sys.executable, "-m", "gradcheck_cli", "watch", "--json=-", "script.py"]
    run = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    report = json.loads(run.stdout)
    assert [op["verdict"] for op in report["ops"]] == ["pass", "pass"], run.stdout + run.stderr
    assert "cannot be pickled" in str(report["ops"][1]["notes"])
    return report


def test_workers_start_with_the_gpu_that_a_watched_script_chose(tmp_path):
    (tmp_path / "spy").mkdir()
    (tmp_path / "spy/sitecustomize.py").write_text(SPY.format(log=str(tmp_path / "seen")))
    watch(tmp_path, "cpu", CUDA_VISIBLE_DEVICES="6,7")
    assert set((tmp_path / "seen").read_text().split()) == {"7"}


@pytest.mark.gpu
def test_a_watched_script_gets_a_gpu_that_the_command_could_not_see(tmp_path):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    report = watch(tmp_path, "cuda", CUDA_VISIBLE_DEVICES=f"-1,{first}")  # CUDA stops reading at -1
    assert report["environment"]["device"] == f"cuda ({torch.cuda.get_device_name(0)})"


@pytest.mark.gpu
def test_a_real_gpu_is_listed_and_serves_a_lone_workers(plans, monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    assert driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE == 20
    assert driver.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS == 3
    (plan,) = plans({"name": "conv", "kernel": "conv", "device": "cuda"})
    with closing(Session()) as session:
        assert session._describe_machine().gpus[0] == torch.cuda.get_device_name(0)
        assert exclusive_gpus(1) == set()  # or this process would have locked the workers out
        gpu = ExclusiveGpu()
        monkeypatch.setattr(session, "_exclusive_gpu", lambda device: gpu)
        assert session.run([plan]).ops[0].verdict == "pass"
