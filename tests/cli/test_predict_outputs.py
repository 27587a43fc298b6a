"""`predict` loses no data, finishes an interrupted run, and continues after one input's failure."""

import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edgeseg.cli.main import main
from edgeseg.utils.atomic import atomic_write
from edgeseg.utils.manifest import MANIFEST_NAME
from tests.cli.mock_segmenter import read_rows, save_image, snapshot_files
from tests.io.files import dicom_slices, save_itk, save_nifti, save_series

AFFINE = np.diag([2.0, 2, 3, 1])
SHEARED_AFFINE = AFFINE + np.outer([0, 1, 0, 0], [0, 0, 1, 0])

# Exits without any cleanup at the n-th point before or after a rename.
KILLED_PREDICT = """
import itertools, os, sys
from edgeseg.cli.main import main
from edgeseg.inference import segmenter
from tests.cli.mock_segmenter import MockSegmenter

MockSegmenter.threshold, segmenter.Segmenter = 200, MockSegmenter
points, replace = itertools.count(), os.replace

def replace_or_exit(*paths):
    for action in (lambda: replace(*paths), lambda: None):
        if next(points) == int(sys.argv[1]):
            os._exit(9)
        action()

os.replace = replace_or_exit
main(sys.argv[2:])
"""


def create_volume(value=150):
    voxels = np.zeros((24, 20, 6), np.int16)
    voxels[:2], voxels[8:14, 8:14, 2:4] = -1000, value
    return voxels


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(segmenter, run_cli, out):
    return lambda *arguments: run_cli("predict", "any", *arguments, "--output", out)


@pytest.fixture
def predict_refused(segmenter, run_cli_expecting_error, out, tmp_path):
    """Requires a refusal before any work, and returns its message."""

    def run(*arguments):
        files, call_count = snapshot_files(tmp_path), segmenter.call_count
        message = run_cli_expecting_error("predict", "any", *arguments, "--output", out)
        assert "--overwrite" in message
        assert (snapshot_files(tmp_path), segmenter.call_count) == (files, call_count)
        return message

    return run


@pytest.mark.parametrize("name", ["b_seg.png", "B_SEG.PNG", "previews/b_preview.png", "previews/B_preview.png"])
def test_a_foreign_file_is_refused(name, predict, predict_refused, out, tmp_path):
    inputs = [save_image(tmp_path / "a.png"), save_image(tmp_path / "b.png"), "--preview"]
    save_image(out / name, 3)
    assert str(out / name) in predict_refused(*inputs)
    predict(*inputs, "--overwrite")
    predict(*inputs)
    assert len(read_rows(out)) == 2


@pytest.mark.parametrize("pattern", ["a_seg.png", "previews/a_preview.png", "labels*.ctbl", "labels*.txt"])
def test_an_edited_file_is_refused(pattern, segmenter, predict, predict_refused, out, tmp_path):
    segmenter.labels = ("lesion", "halo")
    predict(save_image(tmp_path / "a.png"), "--preview")
    [path] = out.glob(pattern)
    original = path.read_bytes()
    path.write_bytes(original + b" ")
    assert f"{path} has been edited" in predict_refused(tmp_path / "a.png", "--preview")
    predict(tmp_path / "a.png", "--preview", "--overwrite")
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    ("name", "width"), [("p2/img.png", 20), ("p2/img.png", 10), ("p1/img.png", 20), ("IMG.png", 20)]
)
def test_a_second_patient_is_refused(name, width, predict, predict_refused, tmp_path):
    predict(save_image(tmp_path / "p1/img.png"))
    assert "another input" in predict_refused(save_image(tmp_path / name, width))


@pytest.mark.parametrize("name", ["a_seg.png", "measurements.csv"])
@pytest.mark.parametrize("is_dangling", [False, True])
def test_a_symbolic_link_is_refused_and_never_followed(name, is_dangling, predict, predict_refused, out, tmp_path):
    predict(save_image(tmp_path / "a.png"))
    target = (out / name).rename(tmp_path / "target")
    (out / name).symlink_to(tmp_path / "absent" if is_dangling else target)
    assert "symbolic link" in predict_refused(tmp_path / "a.png")
    content = target.read_bytes()
    predict(save_image(tmp_path / "a.png", 20), "--overwrite")
    assert (target.read_bytes(), (out / name).is_symlink(), (tmp_path / "absent").exists()) == (content, False, False)


def test_overwrite_never_replaces_an_input(segmenter, run_cli_expecting_error, tmp_path):
    inputs = [save_image(tmp_path / name) for name in ("a.png", "a_seg.png")]
    assert "is an input" in run_cli_expecting_error("predict", "any", *inputs, "--output", tmp_path, "--overwrite")


def test_only_changed_work_is_repeated(segmenter, predict, out, tmp_path):
    path = save_image(tmp_path / "a.png")
    predict(path)
    files = snapshot_files(out)
    path.touch()
    predict(path)
    assert (segmenter.call_count, snapshot_files(out)) == (1, files)
    predict(path, "--flips")
    predict(path, "--flips", "--preview")
    predict(path, "--flips")
    assert segmenter.call_count == 3
    preview = (out / "previews/a_preview.png").read_bytes()
    segmenter.threshold = 200
    predict(path)
    assert [row["area_pixels"] for row in read_rows(out)] == ["20"]
    assert (out / "previews/a_preview.png").read_bytes() != preview


def test_a_moved_input_or_a_copied_study_is_the_same_input(segmenter, run_cli, tmp_path):
    study = tmp_path / "study"
    run_cli("predict", "any", save_image(study / "in/a.png"), "--output", study / "out")
    (study / "in").rename(study / "moved")
    for directory in (study, shutil.copytree(study, tmp_path / "copy")):
        run_cli("predict", "any", directory / "moved", "--output", directory / "out")
        assert [row["input"] for row in read_rows(directory / "out")] == [str(directory / "moved/a.png")]
    assert segmenter.call_count == 1


def test_masks_beside_their_images_are_not_inputs_of_a_rerun(segmenter, predict, out):
    for name in ("a.png", "a.bmp"):
        save_image(out / name)
    predict(out)
    predict(out)
    assert (segmenter.call_count, len(read_rows(out))) == (2, 2)


@pytest.mark.parametrize("name", ["ct.mhd", "ct.nhdr", "ct"])
def test_every_file_of_a_volume_identifies_it(name, segmenter, predict, predict_refused, tmp_path):
    segmenter.kind, path = "ct", tmp_path / name

    def save_volume(value):
        if path.suffix:
            save_itk(path, create_volume(value), AFFINE, compress=False)
        else:
            save_series(path, dicom_slices(create_volume(value), AFFINE))

    save_volume(150)
    predict(path)
    predict(path)
    assert segmenter.call_count == 1
    save_volume(50)
    assert "another input" in predict_refused(path)


def test_another_series_and_a_foreign_dicom_seg_are_refused(segmenter, predict, predict_refused, out, tmp_path):
    segmenter.kind = "ct"
    for series in (1, 2):
        save_series(tmp_path / "ct", dicom_slices(create_volume(), AFFINE, series), prefix=f"S{series}")
    predict(tmp_path / "ct", "--series", "1")
    assert "another input" in predict_refused(tmp_path / "ct", "--series", "2")
    pytest.importorskip("highdicom")
    (out / "ct_seg.dcm").write_text("drawn in a viewer")
    assert "ct_seg.dcm" in predict_refused(tmp_path / "ct", "--series", "1", "--format", "dicom-seg")


def test_a_side_file_is_guarded_only_if_it_is_written(segmenter, predict, predict_refused, out, tmp_path):
    segmenter.kind = "ct"
    out.mkdir()
    for name in ("straight", "tilted"):
        (out / f"{name}_seg.nrrd").write_text("drawn in a viewer")
    predict(save_nifti(tmp_path / "straight.nii", create_volume(), AFFINE), "--overwrite")
    predict(tmp_path / "straight.nii", "--preview")
    assert (out / "straight_seg.nrrd").read_text() == "drawn in a viewer"
    save_series(tilted := tmp_path / "tilted", dicom_slices(create_volume(), SHEARED_AFFINE))
    assert "tilted_seg.nrrd" in predict_refused(tilted)
    predict(tilted, "--overwrite")
    assert (out / "tilted_seg.nrrd").read_bytes().startswith(b"NRRD")
    predict(save_nifti(tmp_path / "tilted.nii", create_volume(), AFFINE), "--overwrite")
    assert not (out / "tilted_seg.nrrd").exists()


def test_models_with_other_labels_get_their_own_colour_tables(segmenter, predict, out, tmp_path):
    predict(save_image(tmp_path / "a.png"))
    assert not list(out.glob("labels*"))
    segmenter.kind = "ct"
    for label in ("liver", "spleen"):
        segmenter.labels = (label,)
        predict(save_nifti(tmp_path / f"{label}.nii", create_volume(), AFFINE))
    for pattern in ("*.ctbl", "*.txt"):
        tables = [path.read_text() for path in out.glob(pattern)]
        assert sorted(("liver" in table, "spleen" in table) for table in tables) == [(False, True), (True, False)]


def test_concurrent_runs_do_not_replace_each_others_mask(segmenter, monkeypatch, out, tmp_path):
    barrier, segment = threading.Barrier(2, timeout=30), segmenter.segment
    monkeypatch.setattr(segmenter, "segment", lambda self, image: (barrier.wait(), segment(self, image))[1])
    paths = [save_image(tmp_path / f"p{width}/img.png", width) for width in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        statuses = list(pool.map(lambda path: main(["predict", "any", str(path), "--output", str(out)]), paths))
    assert sorted(statuses) == [0, 1]
    winner = statuses.index(0)
    assert [(row["input"], row["area_pixels"]) for row in read_rows(out)] == [(str(paths[winner]), str(5 + 5 * winner))]


@pytest.mark.parametrize("kill_point", range(10))
def test_a_rerun_completes_a_killed_run(kill_point, segmenter, predict, run_python, out, tmp_path):
    """The killed run replaces the outputs of `a` from other weights, and creates those of `b`."""
    inputs = [save_image(tmp_path / "a.png"), save_image(tmp_path / "b.png", 20), "--preview"]
    predict(inputs[0], "--preview")
    killed = run_python("-c", KILLED_PREDICT, kill_point, "predict", "any", *inputs, "--output", out, check=False)
    assert killed.returncode == 9, killed.stdout
    with (out / MANIFEST_NAME).open("a") as manifest:
        manifest.write('{"name": "trunca')
    segmenter.threshold, segmenter.call_count = 200, 0
    predict(*inputs)
    predict(*inputs)
    assert segmenter.call_count == 2 - (kill_point + 1) // 4
    assert [row["area_pixels"] for row in read_rows(out)] == ["20", "40"]
    assert not list(out.rglob(".draft*"))


def test_only_dead_writers_temporary_files_are_removed(predict, out, tmp_path):
    with atomic_write(out / "live.txt") as temporary_path:
        temporary_path.write_text("text")
        (out / ".draft-0123abcd-a_seg.png").touch()
        (out / ".draft-notes.txt").touch()
        predict(save_image(tmp_path / "a.png"))
    assert (out / "live.txt").read_text() == "text"
    assert [path.name for path in out.glob(".draft*")] == [".draft-notes.txt"]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000 bytes."),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    ],
)
@pytest.mark.parametrize("stage", ["read", "segment", "write"])
def test_out_of_memory_fails_one_input(stage, error, segmenter, run_cli_expecting_error, monkeypatch, out, tmp_path):
    from edgeseg.inference import batch, outputs

    stages = {"read": (batch, "read_image"), "segment": (segmenter, "segment"), "write": (outputs, "write_mask")}
    original, errors = getattr(*stages[stage]), [error]

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return original(*arguments)

    monkeypatch.setattr(*stages[stage], fail_once)
    inputs = [save_image(tmp_path / f"{name}.png") for name in "abc"]
    assert "a.png: out of memory" in run_cli_expecting_error("predict", "any", *inputs, "--output", out)
    assert [row["mask"] for row in read_rows(out)] == ["b_seg.png", "c_seg.png"]


@pytest.mark.parametrize("target", ["os.fsync", "PIL.Image.Image.save"])
def test_a_full_disk_names_the_output(target, segmenter, run_cli_expecting_error, monkeypatch, out, tmp_path):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = save_image(tmp_path / "a.png")
    monkeypatch.setattr(target, raise_disk_full)
    message = run_cli_expecting_error("predict", "any", path, "--output", out)
    assert "No space left" in message and "a_seg.png" in message and ".draft" not in message
    assert not list(out.glob("[!.]*")) and not list(out.glob(".draft*"))
