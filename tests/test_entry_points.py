"""Every way in gives one mask, with the settings that the weights were trained with."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from edgeseg import InputError, Segmenter
from edgeseg.bundle.copying import copy_bundle
from edgeseg.utils.package import BUNDLES_DIRECTORY


def saved(path):
    return np.asarray(nib.load(path).dataobj) if path.suffix == ".gz" else np.asarray(Image.open(path)) // 255


def first_test_image(data):
    return sorted((data / "test" / "images").iterdir())[0]


def test_one_mask_from_every_entry_point(run_and_data, run_cli, tmp_path):
    run, data = run_and_data
    path, weights = first_test_image(data), run / "models" / "model.pt"
    name = json.loads((run / "configs" / "metadata.json").read_text())["name"]
    segmenter = Segmenter(run)
    mask = segmenter(path)
    truth = saved(data / "test" / "labels" / path.name.replace(".jpg", ".png"))
    assert mask.dtype == np.uint8
    assert 2 * ((mask == truth) & (truth > 0)).sum() / ((mask > 0).sum() + (truth > 0).sum()) > 0.6

    if path.suffix == ".gz":
        assert np.array_equal(segmenter(nib.load(path).get_fdata(), affine=nib.load(path).affine), mask)
    else:
        assert np.array_equal(segmenter(np.asarray(Image.open(path))), mask)
    run_cli("predict", run, path.parent, "--output", tmp_path / "run")
    run_cli("predict", name, path, "--weights", weights, "--output", tmp_path / "named")
    for label, bundle in (("monai run", run), ("monai named", BUNDLES_DIRECTORY / name)):
        directories = {"dataset_dir": str(path.parent), "output_dir": str(tmp_path / label), "weights": str(weights)}
        monai.bundle.run(config_file=str(bundle / "configs" / "inference.json"), logging_file=False, **directories)
    for directory in tmp_path.iterdir():
        assert np.array_equal(saved(min(directory.glob("*_seg.*"))), mask), directory.name


def test_a_scan_in_another_axis_order_gives_the_same_organs(ct_run, ct_dataset, run_cli, tmp_path):
    scan = nib.load(first_test_image(ct_dataset))
    turn = np.array([[2, -1], [0, 1], [1, -1]])
    nib.save(scan.as_reoriented(turn), tmp_path / "turned.nii.gz")
    run_cli("predict", ct_run, tmp_path / "turned.nii.gz", "--output", tmp_path)
    found = nib.load(tmp_path / "turned_seg.nii.gz")
    expected = nib.Nifti1Image(Segmenter(ct_run)(first_test_image(ct_dataset)), scan.affine).as_reoriented(turn)
    np.testing.assert_allclose(found.affine, expected.affine)
    assert np.array_equal(found.dataobj, expected.dataobj)


def test_cropping_air_from_a_scan_changes_nothing(ct_run, ct_dataset):
    scan, segmenter = nib.load(first_test_image(ct_dataset)), Segmenter(ct_run)
    voxels = scan.get_fdata()
    voxels[:, :4] = voxels[:, -4:] = -1000
    assert np.array_equal(segmenter(voxels[:, 4:-4], scan.affine), segmenter(voxels, scan.affine)[:, 4:-4])


def test_a_ct_array_needs_its_affine(ct_run):
    with pytest.raises(InputError, match="affine"):
        Segmenter(ct_run)(np.zeros((64, 64, 4), np.int16))


def test_images_of_any_size(skin_run, tiled_run):
    for segmenter in (Segmenter(skin_run), Segmenter(tiled_run)):
        for shape in [(1, 1), (3, 200), (131, 67, 3)]:
            assert segmenter(np.full(shape, 200, np.uint8)).shape == shape[:2]


def test_threads_share_a_segmenter(run_and_data):
    run, data = run_and_data
    segmenter, paths = Segmenter(run), sorted((data / "train" / "images").iterdir())[:2] * 3
    with ThreadPoolExecutor(4) as pool:
        masks = list(pool.map(segmenter, paths))
    assert all(np.array_equal(mask, segmenter(path)) for mask, path in zip(masks, paths, strict=True))


def test_a_moved_run_predicts_from_any_directory_without_monai(skin_run, image_dataset, run_python, tmp_path):
    shutil.copytree(skin_run, tmp_path / "my #1 run")
    code = "import sys, edgeseg; print(edgeseg.Segmenter('my #1 run')(sys.argv[1]).sum(), 'monai' in sys.modules)"
    path = first_test_image(image_dataset)
    expected = Segmenter(skin_run)(path)
    assert run_python("-c", code, path, cwd=tmp_path).stdout.split() == [str(expected.sum()), "False"]
    config = "my #1 run/configs/inference.json"
    run_python("-m", "monai.bundle", "run", f"--config_file='{config}'", "--dataset_dir", path.parent, cwd=tmp_path)
    assert np.array_equal(saved(tmp_path / "eval" / f"{path.stem}_seg.png"), expected)


def test_a_bad_file_does_not_stop_the_good_ones(skin_run, image_dataset, run_cli_expecting_error, tmp_path):
    inputs = shutil.copytree(image_dataset / "test" / "images", tmp_path / "in")
    good = len(list(inputs.iterdir()))
    (inputs / "a broken.jpg").write_bytes(b"")
    assert "a broken.jpg" in run_cli_expecting_error("predict", skin_run, inputs, "--output", tmp_path / "cli")
    with pytest.raises(RuntimeError):
        config = str(skin_run / "configs" / "inference.json")
        monai.bundle.run(
            config_file=config, logging_file=False, dataset_dir=str(inputs), output_dir=str(tmp_path / "run")
        )
    assert [len(list((tmp_path / name).glob("*_seg.png"))) for name in ("cli", "run")] == [good, good]


def test_a_mask_never_replaces_an_input(skin_run, image_dataset, run_cli_expecting_error, tmp_path):
    inputs = [tmp_path / "a.png", tmp_path / "a_seg.png"]
    for path in inputs:
        Image.open(first_test_image(image_dataset)).save(path)
    assert "is an input" in run_cli_expecting_error("predict", skin_run, *inputs, "--output", tmp_path)


def test_weights_that_travel_alone_keep_their_settings(ct_run, ct_dataset, tmp_path):
    shutil.copy(ct_run / "models" / "model.pt", tmp_path / "alone.pt")
    segmenter = Segmenter("evitunet_synapse", tmp_path / "alone.pt")
    assert segmenter.settings.window == (-200, 300)
    assert np.array_equal(segmenter(first_test_image(ct_dataset)), Segmenter(ct_run)(first_test_image(ct_dataset)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file, state: file.unlink(), "no weights file"),
        (lambda file, state: file.write_bytes(file.read_bytes()[:999]), "truncated"),
        (lambda file, state: torch.save({"model": state}, file), "bare state dict"),
        (lambda file, state: torch.save({"x": shutil.Error()}, file), "other than weights"),
        (lambda file, state: torch.save(dict(list(state.items())[1:]), file), "do not fit"),
        (lambda file, state: torch.save({k: v * torch.nan for k, v in state.items()}, file), "NaN"),
        (lambda file, state: (torch.save(dict(state), file), file.with_suffix(".json").unlink()), "no metadata"),
        (lambda file, state: edit(file.with_suffix(".json"), image_size=64), "trained with image_size 48"),
        (lambda file, state: edit(file.with_suffix(".json"), format=3), "upgrade"),
        (lambda file, state: file.with_suffix(".json").write_text("[]"), "not weights metadata"),
    ],
)
def test_doubtful_weights_give_no_mask(
    damage, cause, skin_run, image_dataset, copy_bundle_to_tmp, run_cli_expecting_error, tmp_path
):
    run = copy_bundle_to_tmp(skin_run)
    Segmenter(run)  # what this caches must not outlive the weights
    damage(run / "models" / "model.pt", torch.load(run / "models" / "model.pt"))
    assert cause in run_cli_expecting_error(
        "predict", run, first_test_image(image_dataset), "--output", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_weights_of_another_network_are_refused(skin_run):
    with pytest.raises(InputError, match="are for MambaULite"):
        Segmenter("evitunet_glas", skin_run / "models" / "model.pt")


def test_transforms_that_only_monai_can_run_are_not_skipped(skin_run, copy_bundle_to_tmp, image_dataset, tmp_path):
    steps = json.loads((skin_run / "configs" / "inference.json").read_text())["postprocessing"]
    steps["transforms"].insert(0, {"_target_": "Lambdad", "keys": "pred", "func": "$lambda mask: 1 - mask"})
    run, path = copy_bundle_to_tmp(skin_run, postprocessing=steps), first_test_image(image_dataset)
    with pytest.raises(InputError, match=r"monai\.bundle"):
        Segmenter(run)
    config = str(run / "configs" / "inference.json")
    monai.bundle.run(config_file=config, logging_file=False, dataset_dir=str(path.parent), output_dir=str(tmp_path))
    assert np.array_equal(saved(tmp_path / f"{path.stem}_seg.png"), 1 - Segmenter(skin_run)(path))


@pytest.mark.parametrize(("data", "cause"), [(True, "no weights file"), (False, "dataset_dir")])
def test_an_evaluator_never_runs_without_weights_or_data(data, cause, image_dataset, tmp_path, tmp_path_factory):
    bundle = tmp_path_factory.mktemp("bundle")
    copy_bundle(BUNDLES_DIRECTORY / "mambaulite_ph2", bundle, "edgeseg")
    config = str(bundle / "configs" / "inference.json")
    directories = {"dataset_dir": str(image_dataset / "test" / "images") if data else None, "output_dir": str(tmp_path)}
    with pytest.raises(InputError, match=cause):
        monai.bundle.create_workflow(config_file=config, workflow_type="infer", **directories).evaluator.run()
    assert not list(tmp_path.iterdir())
