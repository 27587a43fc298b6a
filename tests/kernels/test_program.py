import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from edgeseg.acceleration.lowering import lower_network
from edgeseg.kernels import program as module
from edgeseg.kernels.program import Program, UnsupportedOperationError
from edgeseg.networks.mambaulite import MambaULite

ROOT = Path(__file__).parents[2]
IMAGES = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    return lower_network(MambaULite(3, 2), 32)


def run_python(code, directory, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"} | environment
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=directory, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("pool", ["default", "workqueue"])
def test_a_saved_program_is_bitwise_equal_without_torch_in_threads_and_after_a_fork(program, tmp_path, pool):
    program.save(tmp_path / "program")
    np.savez(tmp_path / "case.npz", images=IMAGES, logits=program(IMAGES))
    code = f"""
import os, sys, numpy as np
from concurrent.futures import ThreadPoolExecutor
from edgeseg.kernels.program import Program
program, case = Program.load({str(tmp_path / "program")!r}), dict(np.load({str(tmp_path / "case.npz")!r}))
is_equal = lambda _: np.array_equal(program(case["images"]), case["logits"])
assert is_equal(0) and "torch" not in sys.modules
with ThreadPoolExecutor(3) as threads:
    assert all(threads.map(is_equal, range(6)))
if hasattr(os, "fork"):
    if os.fork() == 0:
        os._exit(not is_equal(0))
    assert os.wait()[1] == 0
"""
    run_python(code, ROOT, NUMBA_THREADING_LAYER=pool)


def test_threads_do_not_share_scratch_memory(program):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(program, np.tile(IMAGES[:, None], (3, 1, 1, 1, 1))))
    assert np.array_equal(np.concatenate(results), np.tile(program(IMAGES), (3, 1, 1, 1)))


def test_another_size_is_rejected(program):
    with pytest.raises(ValueError, match=r"\(32, 32, 3\)"):
        program(IMAGES[:, :1])


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9999] + b"1234" + b[-9995:]]
)
def test_a_corrupt_file_is_rejected(program, tmp_path, corrupt_bytes):
    path = tmp_path / "program"
    program.save(path)
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(UnsupportedOperationError, match="corrupt"):
        Program.load(path)


def test_a_program_for_other_kernels_is_rejected(program, tmp_path, monkeypatch):
    program.save(tmp_path / "program")
    monkeypatch.setattr(module, "SOURCE_HASH", "newer")
    with pytest.raises(UnsupportedOperationError, match="other kernels"):
        Program.load(tmp_path / "program")


POOLING_SCRIPT = """
import importlib.util, sys, numpy as np
spec = importlib.util.spec_from_file_location("{0}", "code/__init__.py", submodule_search_locations=["code"])
sys.modules["{0}"] = importlib.util.module_from_spec(spec)
from {0}.kernels.layers import max_pool
out = np.zeros((1, 1, 1, 16), np.float32)
max_pool(1, out, np.arange(64, dtype=np.float32).reshape(1, 2, 2, 16))
print(out.flat[0], len(max_pool._compiled.stats.cache_hits))
"""


def test_the_compile_cache_follows_package_names_and_helpers_and_needs_no_writable_directory(tmp_path):
    code = shutil.copytree(ROOT / "common", tmp_path / "code", ignore=shutil.ignore_patterns("__pycache__"))

    def run_pooling(*names, **environment):
        script = "".join(POOLING_SCRIPT.format(name) for name in names)
        return run_python(script, tmp_path, OMP_NUM_THREADS="1", NUMBA_CACHE_DIR="", **environment).splitlines()

    assert run_pooling("one") == ["48.0 0"]
    assert run_pooling("two", "one") == ["48.0 0", "48.0 1"]

    helpers = code / "kernels/simd.py"
    helpers.write_text(helpers.read_text().replace('fcmp_ordered("<"', 'fcmp_ordered(">"'))
    assert run_pooling("one") == ["0.0 0"]

    # A file at the directory's path makes it unwritable for root too.
    shutil.rmtree(code / "kernels/__pycache__")
    (code / "kernels/__pycache__").touch()
    if sys.platform == "linux":
        assert run_pooling("one", XDG_CACHE_HOME=str(helpers)) == ["0.0 0"]
        assert [run_pooling("one", XDG_CACHE_HOME=str(tmp_path / "cache")) for _ in "12"] == [["0.0 0"], ["0.0 1"]]
