import numpy as np
import pytest
from PIL import Image, ImageDraw

from edgeseg.io.images import RgbImage
from edgeseg.io.label_colours import COLOURS
from edgeseg.reporting.overlays import MARGIN, TRUTH_COLOUR, draw_comparison
from edgeseg.reporting.preview import GAP, PLANE_SIZE
from tests.io.files import ORIENTATIONS, dicom_slices, save_nifti, save_series, turned


def read_planes(path):
    """Each plane of a preview whose planes are all wider than tall, with its margins."""
    canvas, width = np.asarray(Image.open(path)), PLANE_SIZE + 2 * MARGIN
    return [canvas[:, index * (width + GAP) :][:, :width] for index in range(3)]


def find_outline(pixels, index=0):
    rows, columns = np.nonzero((pixels == COLOURS[index]).all(axis=2))
    return rows, columns


def recognize_letter(margin):
    def crop_glyph(pixels):
        image = Image.fromarray(pixels)
        return image.crop(image.getbbox()).tobytes()

    for candidate in "RLAP":
        sample = Image.new("RGB", (40, 40))
        ImageDraw.Draw(sample).text((20, 20), candidate, "white", anchor="mm", font_size=20)
        if crop_glyph(np.asarray(sample)) == crop_glyph(margin):
            return candidate


def test_planes_are_labelled_and_to_scale_in_any_axis_order(thresholds, body, run_cli, tmp_path):
    thresholds("ct", {"cube": 9})
    voxels, affine = body[0][:, :29].copy(), body[1]
    voxels[voxels > 200] = 0
    for index, orientation in enumerate(ORIENTATIONS[::7]):
        save_nifti(tmp_path / "in" / f"{index}.nii", *turned(voxels, affine, orientation))
    save_series(tmp_path / "in" / "dicom", dicom_slices(voxels, affine, rescales=[(1, -1100), (2, -1024)] * 6))
    run_cli("predict", "any", tmp_path / "in", "--output", tmp_path, "--preview")
    previews = list((tmp_path / "previews").iterdir())
    assert len(previews) == 8
    for path in previews:
        for plane, letters, expected_letter, mm in zip(
            read_planes(path), ("RL", "RL", "AP"), "LLA", (90, 90, 87), strict=True
        ):
            assert recognize_letter(plane[:, :MARGIN]) + recognize_letter(plane[:, -MARGIN:]) == letters
            rows, columns = find_outline(plane)
            assert letters[int(columns.mean() > plane.shape[1] / 2)] == expected_letter
            assert rows.max() < len(plane) / 2
            assert [np.ptp(rows), np.ptp(columns)] == pytest.approx([24 / mm * PLANE_SIZE] * 2, abs=2)
            assert plane[rows.max() + 9, int(columns.mean()), 0] == 102  # water


def test_a_tilted_gantry_is_drawn_slanted(thresholds, body, run_cli, tmp_path):
    thresholds("ct", ["cube"])
    voxels, affine = body[0][:, 12:29].copy(), body[1]
    voxels[30:] = 0
    affine[1, 2] = 3
    run_cli("predict", "any", save_nifti(tmp_path / "a.nii", voxels, affine), "--output", tmp_path, "--preview")
    rows, columns = find_outline(read_planes(tmp_path / "previews" / "a_preview.png")[2])
    assert np.ptp(columns) / np.ptp(rows) == pytest.approx((24 + 4 * 3) / 24, abs=0.03)  # 4 slices, 3 mm each
    assert columns[rows == rows.min()].mean() < columns[rows == rows.max()].mean()


@pytest.mark.parametrize("value", [0, 150])
def test_one_voxel_is_found_and_an_empty_mask_is_drawn(value, thresholds, run_cli, tmp_path):
    thresholds("ct", ["病変"])
    voxels = np.full((200, 195, 2), -1000, np.int16)
    voxels[51, 77, 1] = value
    run_cli("predict", "any", save_nifti(tmp_path / "a.nii", voxels, np.eye(4)), "--output", tmp_path, "--preview")
    assert [find_outline(plane)[0].size > 0 for plane in read_planes(tmp_path / "previews" / "a_preview.png")] == [
        value > 0
    ] * 3


def test_an_images_preview_is_never_an_input(thresholds, run_cli, run_cli_expecting_error, measured, tmp_path):
    thresholds("picture", ["lesion"])
    pixels = np.full((1024, 4096), 60, np.uint8)
    pixels[400:800, 2000:3000] = 200
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(pixels[:1, :1]).save(tmp_path / "a_preview.png")
    for _ in range(2):
        run_cli("predict", "any", tmp_path, "--output", tmp_path, "--preview")
    assert [row["mask"] for row in measured(tmp_path)] == ["a_seg.png", "a_preview_seg.png"]
    preview = tmp_path / "previews" / "a_preview.png"
    canvas = np.asarray(Image.open(preview))
    rows, columns = find_outline(canvas[:, :1024])
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (100, 199, 500, 749)
    assert (canvas[150, 600, 0], canvas[50, 600, 0]) == (200, 60)
    assert find_outline(canvas[:, 1024:])[0].size == 15 * 15  # the legend's key
    assert "is an input" in run_cli_expecting_error(
        "predict", "any", tmp_path / "a.png", preview, "--output", tmp_path, "--preview"
    )


def test_a_comparison_has_the_preview_colour_and_no_outline_of_ignored_pixels():
    image, (truth, prediction) = RgbImage(np.zeros((64, 64, 3), np.uint8)), np.zeros((2, 64, 64), np.uint8)
    truth[4:20, 4:20], truth[40:60, 40:60], prediction[4:20, 30:50] = 1, 255, 1
    pixels = np.asarray(draw_comparison(image, truth, prediction, 64, ignore_id=255))
    assert np.argwhere((pixels == TRUTH_COLOUR).all(axis=2)).max() == 19
    assert find_outline(pixels)[1].min() == 30
    assert TRUTH_COLOUR not in COLOURS
