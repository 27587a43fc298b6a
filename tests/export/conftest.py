import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest


class Environment:
    """A Python that has our dependencies, but not edgeseg: a plain path in a .pth file skips the editable install."""

    def __init__(self, directory):
        venv.create(directory)
        self.scripts, self.packages = (
            Path(sysconfig.get_path(name, "venv", {"base": str(directory)})) for name in ("scripts", "purelib")
        )
        (self.packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        self.cwd = directory / "somewhere else"
        self.cwd.mkdir()

    def run(self, program, *arguments):
        command = [self.scripts / program, *map(str, arguments)]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(command, cwd=self.cwd, env=env, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


@pytest.fixture
def without_edgeseg(tmp_path):
    environment = Environment(tmp_path / "environment")
    code = "from importlib.util import find_spec; print(find_spec('edgeseg'), find_spec('common'))"
    assert environment.run("python", "-c", code).split() == ["None", "None"]
    return environment
