import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.util import find_spec

import nibabel
import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from edgeseg.reporting import measurements
from edgeseg.reporting.csv_table import write_table
from edgeseg.utils.manifest import LOCK_NAME
from tests.io.files import ORIENTATIONS, dicom_slices, save_nifti, save_series, turned

EXPECTED = [
    ("cube", "384", "13.824", "150", "false"),
    ("low", "24", "0.864", "240", "true"),
    ("no", "0", "0", "", "false"),
]


def select_sizes(rows):
    return [tuple(row[key] for key in ("label", "voxels", "volume_ml", "mean_hu", "touches_edge")) for row in rows]


def save_image(path, width=10):
    pixels = np.zeros((20, 50), np.uint8)
    pixels[5:10, 1 : 1 + width] = 255
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def test_any_axis_order_shear_rescale_and_unit(thresholds, body, run_cli, measured, tmp_path, monkeypatch):
    monkeypatch.setattr(measurements, "SLAB_VOXELS", 3000)
    thresholds("ct", {"cube": 7, "low": 255, "no": 1})
    voxels, affine = body
    affine[1, 2] = 2.5
    for index, orientation in enumerate(ORIENTATIONS[::5]):
        save_nifti(tmp_path / "in" / f"{index}.nii", *turned(voxels, affine, orientation))
    save_series(tmp_path / "in" / "dicom", dicom_slices(*body, rescales=[(1, -1100), (2, -1024), (0.5, -1000)] * 4))
    metres = nibabel.Nifti1Image(voxels, np.diag([0.001, 0.001, 0.001, 1]) @ affine)
    metres.header.set_xyzt_units("meter")
    nibabel.save(metres, tmp_path / "in" / "metres.nii")
    run_cli("predict", "any", tmp_path / "in", "--output", tmp_path / "out")
    assert select_sizes(measured(tmp_path / "out")) == EXPECTED * 12


def test_a_volume_without_spacing_has_no_volume_ml(thresholds, run_cli, measured, tmp_path):
    thresholds("ct", ["organ"])
    image = np.zeros((16, 16), np.float32)
    image[4:8, 4:8] = 0.75
    np.savez(tmp_path / "slice.npz", image=image)
    run_cli("predict", "any", tmp_path / "slice.npz", "--output", tmp_path, "--preview")
    assert select_sizes(measured(tmp_path)) == [("organ", "16", "", "175", "true")]


def test_later_runs_keep_earlier_rows(thresholds, run_cli, run_cli_expecting_error, measured, tmp_path):
    thresholds("picture", ["-lésion"])
    out = tmp_path / "out"
    run_cli("predict", "any", save_image(tmp_path / "=é,1.png"), save_image(tmp_path / "b.png"), "--output", out)
    (tmp_path / "bad.png").touch()
    inputs = [save_image(tmp_path / "other" / "b.png", 49), tmp_path / "bad.png"]
    assert "bad.png" in run_cli_expecting_error("predict", "any", *inputs, "--output", out, "--overwrite")
    assert [list(row.values()) for row in measured(out)] == [
        [str(tmp_path / "=é,1.png"), "'=é,1_seg.png", "'-lésion", "50", "5", "false"],
        [str(tmp_path / "other" / "b.png"), "b_seg.png", "'-lésion", "245", "24.5", "true"],
    ]
    assert (out / "measurements.csv").read_bytes().startswith(b"\xef\xbb\xbfinput,mask,label,area_pixels,area_percent,")
    assert len(list(out.glob("[!.]*"))) == 3


def test_concurrent_runs_keep_every_row(thresholds, run_cli, measured, tmp_path):
    thresholds("picture", ["lesion"])
    paths = [save_image(tmp_path / f"{width}.png", width) for width in range(1, 13)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda path: run_cli("predict", "any", path, "--output", tmp_path), paths))
    assert sorted(int(row["area_pixels"]) for row in measured(tmp_path)) == list(range(5, 65, 5))


def test_a_held_lock_is_waited_for_and_a_dead_one_is_not(thresholds, run_cli, measured, tmp_path):
    thresholds("picture", ["lesion"])
    with ThreadPoolExecutor(1) as pool:
        with FileLock(tmp_path / LOCK_NAME):
            run = pool.submit(run_cli, "predict", "any", save_image(tmp_path / "a.png"), "--output", tmp_path)
            assert not wait([run], timeout=0.3).done
            assert not (tmp_path / "measurements.csv").exists()
        run.result()
    assert (tmp_path / LOCK_NAME).exists()
    run_cli("predict", "any", save_image(tmp_path / "b.png"), "--output", tmp_path)
    assert len(measured(tmp_path)) == 2


def test_a_users_columns_rows_and_cells_survive(thresholds, run_cli, measured, tmp_path):
    thresholds("picture", ["lesion"])
    out = tmp_path / "out"
    command = ["predict", "any", *(save_image(tmp_path / f"{name}.png") for name in "abc"), "--output", out]
    run_cli(*command)
    a, b, c = measured(out)
    added_rows = [{"label": "total", "note": "sum"}, c | {"label": "halo"}, c | {"area_pixels": "7", "note": "rater 2"}]
    write_table(
        out / "measurements.csv",
        [a | {"note": "naevus", "touches_edge": "FALSE"}, b | {"area_pixels": "49"}, c, *added_rows],
    )
    edited_rows = measured(out)
    run_cli(*command)
    run_cli(*command, "--overwrite")
    assert measured(out) == edited_rows

    save_image(tmp_path / "a.png", 20)  # another patient, who must not inherit the note
    run_cli(*command, "--overwrite")
    assert measured(out)[:-1] == [edited_rows[0] | {"mask": ""}, *edited_rows[1:]]
    assert measured(out)[-1] == a | {"area_pixels": "100", "area_percent": "10", "note": ""}

    thresholds("picture", ["mole"])
    run_cli(*command)
    rows = measured(out)
    assert [row["label"] for row in rows if row["mask"]] == ["halo", "mole", "mole", "mole"]
    assert [(row["area_pixels"], row["note"]) for row in rows if not row["mask"]] == [
        ("50", "naevus"),
        ("49", ""),
        ("", "sum"),
        ("7", "rater 2"),
    ]


def test_a_rerun_restores_a_deleted_table(thresholds, run_cli, measured, tmp_path):
    thresholds("picture", ["lesion"])
    command = ["predict", "any", save_image(tmp_path / "a.png"), "--output", tmp_path]
    run_cli(*command)
    expected = measured(tmp_path)
    (tmp_path / "measurements.csv").unlink()
    run_cli(*command)
    assert measured(tmp_path) == expected


@pytest.mark.parametrize(
    "content",
    [
        b"input;mask\na;b\n",
        b"input,mask\n\xe9,b\n",
        b"weight,height\n70,180\n",
        b"weight\n",
        b"input,mask,x,x\n,,1,2\n",
    ],
)
def test_another_table_is_not_overwritten(content, thresholds, run_cli_expecting_error, tmp_path):
    thresholds("picture", ["lesion"])
    (tmp_path / "measurements.csv").write_bytes(content)
    assert "move it" in run_cli_expecting_error("predict", "any", save_image(tmp_path / "a.png"), "--output", tmp_path)
    assert (tmp_path / "measurements.csv").read_bytes() == content
    assert not (tmp_path / "a_seg.png").exists()


def test_a_networks_results_describe_its_mask(ct_run, ct_dataset, run_cli, measured, tmp_path):
    path = shutil.copy(next((ct_dataset / "test" / "images").iterdir()), tmp_path / "a.nii.gz")
    run_cli("predict", ct_run, path, "--output", tmp_path, "--preview")
    volume, liver = nibabel.load(path), nibabel.load(tmp_path / "a_seg.nii.gz").get_fdata() == 5
    [row] = [row for row in measured(tmp_path) if row["label"] == "liver"]
    assert float(row["volume_ml"]) == pytest.approx(liver.sum() * np.prod(volume.header.get_zooms()) / 1000, 1e-5)
    assert float(row["mean_hu"]) == pytest.approx(volume.get_fdata()[liver].mean(), 1e-5)
    assert (tmp_path / "previews" / "a_preview.png").is_file()


def test_results_need_no_heavy_library(run_python):
    modules = "edgeseg.inference.batch, edgeseg.reporting.preview"
    modules += ", edgeseg.reporting.dicom_seg" * bool(find_spec("highdicom"))
    blocked = "dict.fromkeys(['torch', 'monai', 'scipy', 'numba', 'tqdm'])"
    run_python("-c", f"import sys; sys.modules.update({blocked}); import {modules}")
