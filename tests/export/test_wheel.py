"""The package as users install it."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edgeseg
from edgeseg import Segmenter

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SHIPPED = "bundles/mambaulite_isic2017/models"


@pytest.fixture(scope="module")
def checkout(skin_run, tmp_path_factory):
    """A repository of this working tree with known shipped weights, and a user's own untracked weights."""
    directory = tmp_path_factory.mktemp("checkout")
    for name in ("common", "bundles"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__", "models", "eval"))
    for name in ("setup.py", "pyproject.toml", "requirements.txt", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    shutil.copytree(skin_run / "models", directory / SHIPPED)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        subprocess.run([*git, *command], cwd=directory, check=True, capture_output=True)
    shutil.copytree(skin_run / "models", directory / "bundles/mambaulite_ph2/models")
    shutil.copy(skin_run / "models/model.pt", directory / SHIPPED / "mine.pt")
    return directory


@pytest.fixture(scope="module")
def wheel(checkout, run_python):
    """Built from the source archive, so that MANIFEST.in is tested too."""
    run_python("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=checkout)
    [archive] = checkout.glob("dist/*.tar.gz")
    run_python("-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", "-w", archive.parent, archive)
    return next(checkout.glob("dist/*.whl"))


def install_package(environment, source):
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    environment.run("python", "-m", "pip", "install", *options, source)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }


def test_the_wheel_holds_one_package_with_all_code_and_only_shipped_weights(wheel, checkout):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert not any(b'"common.' in archive.read(name) for name in names if name.endswith(".json"))
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"edgeseg"}
    expected = {f"edgeseg/{name}" for name in read_files(checkout / "common") if "__pycache__" not in name}
    expected |= {f"edgeseg/bundles/{name}" for name in read_files(checkout / "bundles") if "/models/" not in name}
    expected |= {f"edgeseg/{SHIPPED}/model.pt", f"edgeseg/{SHIPPED}/model.json"}
    assert {name for name in names if name.startswith("edgeseg/")} == expected


def test_the_wheel_declares_its_version_and_types(wheel):
    assert wheel.name.startswith(f"edgeseg-{edgeseg.__version__}-")
    assert "edgeseg/py.typed" in zipfile.ZipFile(wheel).namelist()


def test_the_build_imports_no_dependency(checkout, run_python, tmp_path):
    """pip builds in an isolated environment. `-S` hides site-packages in the same way."""
    script = "import pathlib, sys; from common.bundle.copying import copy_bundle; "
    script += "copy_bundle(*map(pathlib.Path, sys.argv[1:]), 'edgeseg')"
    run_python("-S", "-c", script, "bundles/mambaulite_ph2", tmp_path, cwd=checkout)


def test_git_installs_what_the_wheel_holds(wheel, checkout, without_edgeseg):
    install_package(without_edgeseg, f"git+{checkout.as_uri()}")
    with zipfile.ZipFile(wheel) as archive:
        expected = {name[8:]: archive.read(name) for name in archive.namelist() if name.startswith("edgeseg/")}
    assert read_files(without_edgeseg.packages / "edgeseg") == expected
    assert "predict" in without_edgeseg.run("edgeseg", "--help")


def test_the_installed_wheel_works_and_is_not_modified(wheel, without_edgeseg, skin_run, image_dataset):
    install_package(without_edgeseg, wheel)
    package, run, cwd = without_edgeseg.packages / "edgeseg", without_edgeseg.run, without_edgeseg.cwd
    before = read_files(package)
    image = next((image_dataset / "test/images").iterdir())
    run("edgeseg", "predict", "mambaulite_isic2017", image, "--output", "masks")
    assert np.array_equal(
        np.asarray(Image.open(cwd / f"masks/{image.stem}_seg.png")) // 255, Segmenter(skin_run)(image)
    )

    config = package / "bundles/mambaulite_isic2017/configs/train.json"
    options = ["--dataset_dir", image_dataset, "--image_size", 32, "--epochs", 1]
    run("python", "-m", "monai.bundle", "run", "training", "--config_file", config, *options)
    assert Segmenter(cwd / "runs/mambaulite_isic2017").settings.image_size == 32
    after = read_files(package)
    assert [name for name in before | after if before.get(name) != after.get(name)] == []
