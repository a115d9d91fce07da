import ctypes
import os
import shlex
import subprocess
import sys

import pytest

from gradcheck_cli.build import BuildError
from gradcheck_cli.build.cache import CACHE_VARIABLE
from gradcheck_cli.build.host import HostModule, build_library
from gradcheck_cli.build.launch import pack_shape
from gradcheck_cli.build.nvrtc import build_cubin
from gradcheck_cli.plans.bundled_kernels import KERNELS
from gradcheck_cli.system.environment import KERNELS_DIR


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    directory = tmp_path / "my caché"
    monkeypatch.setenv(CACHE_VARIABLE, str(directory))
    return directory


@pytest.fixture
def source(tmp_path):
    (tmp_path / "base.cuh").write_text("#define BASE 40\n")
    path = tmp_path / "the answer.cu"
    path.write_text('#include "base.cuh"\nextern "C" int answer() { return BASE + EXTRA; }\n')
    return path


@pytest.fixture
def nvrtc():
    try:
        pytest.importorskip("cuda.bindings.nvrtc").nvrtcVersion()
    except RuntimeError:
        pytest.skip("needs NVRTC")


def answer(source, extra):
    return ctypes.CDLL(str(build_library(source, [f"-DEXTRA={extra}"]))).answer()


def test_a_change_of_flags_source_or_header_rebuilds(source):
    assert answer(source, 2) == 42
    assert answer(source, 3) == 43
    source.with_name("base.cuh").write_text("#define BASE 50\n")
    assert answer(source, 3) == 53
    source.write_text(source.read_text().replace("+", "-"))
    assert answer(source, 3) == 47


def test_parallel_builds_compile_once_and_all_load(source, tmp_path, monkeypatch):
    log, wrapper = tmp_path / "calls", tmp_path / "compiler.sh"
    wrapper.write_text(
        f'echo call >> {shlex.quote(str(log))}; sleep 0.5; {os.environ.get("CXX") or "c++"} "$@"'
    )
    monkeypatch.setenv("CXX", shlex.join(["sh", str(wrapper)]))
    script = (
        "import ctypes, pathlib, sys; from gradcheck_cli.build.host import build_library; "
        "sys.exit(ctypes.CDLL(str(build_library(pathlib.Path(sys.argv[1]), ['-DEXTRA=2']))).answer())"
    )
    builders = [subprocess.Popen([sys.executable, "-c", script, source]) for _ in range(3)]
    assert [builder.wait() for builder in builders] == [42] * 3
    assert log.read_text() == "call\n"


def test_a_failed_build_quotes_the_compiler_and_caches_nothing(source, cache):
    with pytest.raises(BuildError, match="EXTRA"):
        build_library(source)
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


def test_a_missing_compiler_says_what_to_install(source, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(BuildError, match=r"No C\+\+ compiler.*apt install g\+\+"):
        build_library(source)
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(BuildError, match=r"CXX names absent\+\+"):
        build_library(source)


def test_missing_nvrtc_says_what_to_install(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(BuildError, match="pip install 'cuda-bindings"):
        build_cubin(source, "sm_90")


def test_an_unusable_cache_names_the_variable(source, cache):
    cache.write_text("a file is in the way")
    with pytest.raises(BuildError, match=CACHE_VARIABLE):
        build_library(source)


def test_the_host_runs_each_thread_once_in_a_fresh_order(tmp_path):
    source = tmp_path / "turns.cu"
    source.write_text(
        '#include "launch.cuh"\nstruct Shape { Index unused; };\n'
        "DEVICE void turns(Index i, const Shape&, real* clock, real* turn) { turn[i] = ++*clock; }\n"
        "KERNEL(turns)\n"
    )
    launch = HostModule(source, ["-DREAL=double", f"-I{KERNELS_DIR}"]).launcher("turns")

    def order(threads):
        clock, turn = ctypes.c_double(), (ctypes.c_double * (threads + 64))()
        launch(threads, [ctypes.addressof(clock), ctypes.addressof(turn)], pack_shape([0]))
        return tuple(turn[:threads])

    for threads in (1, 2, 3, 100, 1024, 1025, 5003):
        assert sorted(order(threads)) == list(range(1, threads + 1))
    assert len({order(100) for _ in range(10)}) > 5


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_builds_for_a_gpu_with_its_file_name(name):
    cubin = build_cubin(KERNELS_DIR / f"{name}.cu", "sm_80", ["-DREAL=float"]).read_bytes()
    assert f"{name}_forward_kernel".encode() in cubin
    assert f"{name}.cu".encode() in cubin


@pytest.mark.usefixtures("nvrtc")
def test_an_nvrtc_error_quotes_file_and_line(source):
    with pytest.raises(BuildError, match=r"the answer\.cu\(2\)"):
        build_cubin(source, "sm_80")
