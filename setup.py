"""Copies the bundles into the wheel. The rest of the package's configuration is in pyproject.toml."""

import re
import shutil
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


def list_shipped_weights() -> list[str]:
    manifest = (ROOT / "MANIFEST.in").read_text(encoding="utf-8")
    return re.findall(r"^include (bundles/\w+/models/\S+)$", manifest, re.MULTILINE)


class BuildWithBundles(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        # Imported late, so that an unsupported Python reaches pip's `requires-python` error instead of a SyntaxError.
        sys.path.insert(0, str(ROOT))
        from common.bundle.copying import copy_bundle

        package = Path(self.build_lib) / "edgeseg"
        shutil.rmtree(package, ignore_errors=True)  # an earlier build may contain deleted files
        super().run()
        for configs in ROOT.glob("bundles/*/configs"):
            copy_bundle(configs.parent, package / "bundles" / configs.parent.name, "edgeseg")
        for name in list_shipped_weights():
            if (ROOT / name).is_file():
                (package / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(ROOT / name, package / name)


setup(cmdclass={"build_py": BuildWithBundles})
