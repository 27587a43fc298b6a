"""The Makefile's choice of interpreter."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()
needs_make = pytest.mark.skipif(shutil.which("make") is None or os.name == "nt", reason="needs make and a POSIX shell")


@pytest.fixture
def run_make(tmp_path):
    """Dry-runs `make test` in a new checkout, where the given commands pass or fail the version check."""
    for name in ("Makefile", ".python-version", "pyproject.toml", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "cat").symlink_to(shutil.which("cat"))

    def run(exit_codes, *arguments):
        for name, exit_code in exit_codes.items():
            (tmp_path / name).write_text(f"#!/bin/sh\nexit {exit_code}\n")
            (tmp_path / name).chmod(0o755)
        command = [shutil.which("make"), "--dry-run", "test", *arguments]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    return run


@needs_make
def test_make_skips_interpreters_of_another_version(run_make):
    assert "|| python -m venv" in run_make({"python3": 1, "python": 0}).stdout


@needs_make
@pytest.mark.parametrize(("exit_codes", "arguments"), [({"python3": 1}, []), ({"python3": 0}, ["PYTHON=missing"])])
def test_make_stops_with_one_line_without_the_required_version(run_make, exit_codes, arguments):
    result = run_make(exit_codes, *arguments)
    [line] = (result.stdout + result.stderr).splitlines()
    assert result.returncode != 0 and f"needs Python {VERSION}" in line


def test_pip_requires_the_same_version():
    major, minor = map(int, VERSION.split("."))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={VERSION},<{major}.{minor + 1}"
