import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter
from scipy import ndimage

from edgeseg.errors import InputError
from edgeseg.io.images import RgbImage, Volume
from edgeseg.io.masks import read_mask
from edgeseg.io.reading import read_image
from edgeseg.io.writers import write_mask
from edgeseg.labels import SYNAPSE_LABELS, build_id_map_by_name
from tests.io.files import ORIENTATIONS, phantom, save_itk, save_nifti, turned

HU, MASK, AFFINE = phantom()
VOLUME = Volume(HU, AFFINE)
ONE_LABEL, TWO_LABELS = {"lesion": 1}, {"a": 3, "b": 7}


def generate_blobs(seed):
    random = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(random.normal(size=random.integers(30, 90, 2)), 3)
    return field > np.quantile(field, random.uniform(0.3, 0.9))


def create_blank_image(mask):
    return RgbImage(np.zeros((*mask.shape, 3), np.uint8))


def create_uint8_image(values):
    return Image.fromarray(np.asarray(values, np.uint8))


def create_palette_image(indices, colours):
    image = create_uint8_image(indices)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


ENCODINGS = {
    "0 and 1.png": create_uint8_image,
    "0 and 255.png": lambda m: create_uint8_image(m * 255),
    "0 and 255.tif": lambda m: create_uint8_image(m * 255),
    "1 bit.bmp": Image.fromarray,
    "1 bit.png": Image.fromarray,
    "white.bmp": lambda m: create_uint8_image(m * 255).convert("RGB"),
    "rgb of 1.png": lambda m: create_uint8_image(m).convert("RGB"),
    "blue.png": lambda m: create_uint8_image(m[..., None] * [0, 0, 128]),
    "opaque.png": lambda m: create_uint8_image(m * 255).convert("RGBA"),
    "black layer.png": lambda m: create_uint8_image(m[..., None] * [0, 0, 0, 255]),
    "red layer.png": lambda m: create_uint8_image(np.where(m[..., None], [255, 0, 0, 100], [255, 255, 255, 0])),
    "palette.png": lambda m: create_palette_image(m, [(0, 0, 0), (128, 0, 0)]),
    "white first.png": lambda m: create_palette_image(~m, [(255, 255, 255), (0, 0, 0)]),
    "all black palette.png": lambda m: create_palette_image(m, [(0, 0, 0), (0, 0, 0)]),
    "white background.png": lambda m: create_palette_image(m, [(255, 255, 255), (180, 180, 180)]),
    "white background.bmp": lambda m: create_palette_image(m, [(255, 255, 255), (200, 0, 0)]),
    "white background.tif": lambda m: create_palette_image(m, [(255, 255, 255), (180, 180, 180)]),
    "inverting lut.png": lambda m: create_palette_image(m * 255, np.arange(255, -1, -1).repeat(3)),
    "1 bit.tif": Image.fromarray,
    "peak 100.jpg": lambda m: create_uint8_image(m * 100),
    "no black.png": lambda m: create_palette_image(m, [(68, 1, 84), (253, 231, 37)]),
    "instances.bmp": lambda m: create_uint8_image(ndimage.label(m)[0]),
    "255 instances.png": lambda m: create_uint8_image(m * (np.arange(m.size).reshape(m.shape) % 255 + 1)),
    "16-bit instances.png": lambda m: Image.fromarray(ndimage.label(m)[0].astype(np.uint16) * 256),
    "32-bit instances.tif": lambda m: Image.fromarray(ndimage.label(m)[0].astype(np.int32)),
    "float.tif": lambda m: Image.fromarray(m.astype(np.float32)),
    "grey edges.jpg": lambda m: create_uint8_image(m * 255),
    "colour.jpg": lambda m: create_uint8_image(m * 255).convert("RGB"),
    "soft edges.png": lambda m: create_uint8_image(m * 255).filter(
        ImageFilter.Kernel((3, 3), [1, 2, 1, 2, 20, 2, 1, 2, 1])
    ),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_two_class_encoding_gives_the_same_mask(tmp_path, name):
    for seed in range(8):
        mask = generate_blobs(seed)
        ENCODINGS[name](mask).save(tmp_path / name)
        actual = read_mask(tmp_path / name, create_blank_image(mask), {"lesion": seed + 1})
        assert actual.dtype == np.uint8
        np.testing.assert_array_equal(actual, mask * (seed + 1))


@pytest.mark.parametrize("seed", range(8))
def test_every_encoding_of_several_labels_gives_the_same_mask(tmp_path, seed):
    random = np.random.default_rng(seed)
    ids = np.array([0, *random.choice(np.arange(1, 256), 3, replace=False)], np.uint8)
    labels = dict(zip("abc", ids[1:].tolist(), strict=True))
    indices = random.integers(0, 4, (9, 14))
    mask = ids[indices]
    for image in (
        create_uint8_image(mask),
        create_uint8_image(mask).convert("RGB"),
        Image.fromarray(mask.astype(np.uint16)),
        create_palette_image(mask, random.integers(0, 256, (256, 3))),
        create_palette_image(indices, np.repeat(ids, 3)),
    ):
        image.save(tmp_path / "mask.png")
        np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", create_blank_image(mask), labels), mask)


@pytest.mark.parametrize(("labels", "stored"), [({"a": 3}, [0, 255]), (TWO_LABELS, [0, 3, 7])])
def test_written_png_masks_round_trip(tmp_path, labels, stored):
    mask = np.resize(np.array([0, *labels.values()], np.uint8), (5, 7))
    write_mask(tmp_path / "new/mask.png", mask, create_blank_image(mask), labels)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["mask.png"]
    with Image.open(tmp_path / "new/mask.png") as image:
        assert (image.mode, np.unique(image).tolist()) == ("L", stored)
    np.testing.assert_array_equal(read_mask(tmp_path / "new/mask.png", create_blank_image(mask), labels), mask)
    with pytest.raises(ValueError, match="does not fit"):
        write_mask(tmp_path / "mask.png", mask.T, create_blank_image(mask), labels)


@pytest.mark.parametrize(
    ("name", "image", "labels", "cause"),
    [
        ("a.png", create_uint8_image(np.zeros((8, 11))), ONE_LABEL, "size is 11x8 and its image's is 12x8"),
        ("a.png", create_uint8_image(np.zeros((12, 8))), TWO_LABELS, "Rotate it"),
        (
            "a.png",
            create_uint8_image(np.full((8, 12), 255)),
            TWO_LABELS,
            "id 255, out of range for the labels a=3, b=7",
        ),
        ("a.jpg", create_uint8_image(np.full((8, 12), 3)), TWO_LABELS, "JPEG blurs"),
        ("a.jpg", create_uint8_image(np.ones((8, 12))), ONE_LABEL, "white on black"),
        ("a.png", create_uint8_image(np.full((8, 12, 3), (3, 7, 0))), TWO_LABELS, "colours"),
        ("a.png", create_uint8_image(np.resize([(9, 0, 0), (0, 9, 0)], (8, 12, 3))), ONE_LABEL, "no black background"),
        ("a.tif", Image.fromarray(np.full((8, 12), 0.4, np.float32)), ONE_LABEL, "fractions"),
    ],
)
def test_invalid_image_masks_are_refused(tmp_path, name, image, labels, cause):
    image.save(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_mask(tmp_path / name, create_blank_image(np.zeros((8, 12))), labels)


def test_image_mask_as_a_volume_or_a_file_for_each_label(tmp_path):
    mask = generate_blobs(0)
    path = save_nifti(tmp_path / "a.nii.gz", mask.T[..., None].astype(np.uint8), np.eye(4))
    np.testing.assert_array_equal(read_mask(path, create_blank_image(mask), ONE_LABEL), mask)
    create_uint8_image(mask * 255).save(tmp_path / "B.png")
    np.testing.assert_array_equal(read_mask(tmp_path, create_blank_image(mask), TWO_LABELS), mask * 7)


def test_outlines_have_one_based_pixel_centres(tmp_path):
    regions = [
        [(1.5, 1.5), (4.5, 1.5), (4.5, 2.5), (1.5, 2.5)],
        [(4.2, 5.5), (9.2, 0.5), (99, 9), (4.2, 9)],
        [(1, 1), (6, 6)],
    ]
    regions += [[(-9, -9), (-5, -9), (-5, -5)], []]
    vertices = ("".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in region) for region in regions)
    body = "".join(f"<Region><Vertices>{text}</Vertices></Region>" for text in vertices)
    (tmp_path / "a.xml").write_text(f"<Annotations><Annotation><Regions>{body}</Regions></Annotation></Annotations>")
    expected = np.array([list(map(int, row)) for row in ["0000000", "0111000", "0000001", "0000011", "0000111"]])
    np.testing.assert_array_equal(read_mask(tmp_path / "a.xml", create_blank_image(expected), ONE_LABEL), expected)
    with pytest.raises(InputError, match="one class"):
        read_mask(tmp_path / "a.xml", create_blank_image(expected), TWO_LABELS)
    (tmp_path / "a.xml").write_text("<annotation/>")
    with pytest.raises(InputError, match="Aperio"):
        read_mask(tmp_path / "a.xml", create_blank_image(expected), ONE_LABEL)


def test_real_outlines_agree_with_a_published_raster(shared_directory):
    name = "TCGA-HT-8564-01Z-00-DX1"
    image = read_image(shared_directory / f"data/monuseg_official/MoNuSegTestData/{name}.tif", "picture")
    from_outlines = read_mask(shared_directory / f"data/monuseg_official/MoNuSegTestData/{name}.xml", image, ONE_LABEL)
    from_raster = read_mask(shared_directory / f"data/monuseg/test/labels/{name}.png", image, ONE_LABEL)
    assert 2 * (from_outlines & from_raster).sum() / (from_outlines.sum() + from_raster.sum()) > 0.995


@pytest.mark.parametrize("stored", ["u1", "i1", "i2", "u8", "f4", "scaled"])
def test_label_volumes_of_any_type_off_by_rounding(tmp_path, stored):
    values, affine = turned(MASK, AFFINE + np.pad(np.full((3, 4), 0.004), ((0, 1), (0, 0))), ORIENTATIONS[29])
    if stored == "scaled":
        nibabel.save(nibabel.Nifti1Image(values.astype(float), affine, dtype=np.int16), tmp_path / "a.nii")
    else:
        save_nifti(tmp_path / "a.nii", values.astype(stored), affine)
    mask = read_mask(tmp_path / "a.nii", VOLUME, SYNAPSE_LABELS)
    assert mask.dtype == np.uint8 and min(mask.strides) > 0
    np.testing.assert_array_equal(mask, MASK)


def test_subsets_and_mappings_of_ids(tmp_path):
    path = save_nifti(tmp_path / "a.nii", MASK, AFFINE)
    np.testing.assert_array_equal(read_mask(path, VOLUME, {"liver": 5, "spleen": 7}), MASK * np.isin(MASK, [5, 7]))
    ids = dict.fromkeys(range(1, 9), 0) | {1: 7, 2: 3}
    np.testing.assert_array_equal(read_mask(path, VOLUME, TWO_LABELS, ids), (MASK == 1) * 7 + (MASK == 2) * 3)
    with pytest.raises(InputError, match="id 1, 2, 4, 5, 6, 8, out of range"):
        read_mask(path, VOLUME, TWO_LABELS)
    save_nifti(path, (MASK == 5) * np.uint8(255), AFFINE)
    np.testing.assert_array_equal(read_mask(path, VOLUME, {"organ": 2}), (MASK == 5) * 2)


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        (MASK[:, :, 1:], AFFINE, "size is 64x56x5 and its image's is 64x56x6"),
        (MASK, AFFINE + np.eye(4, k=3) * 2, "does not lie on"),
        (MASK, AFFINE @ np.diag([-1, 1, 1, 1]), "does not lie on"),
        (MASK, AFFINE @ np.diag([1.02, 1, 1, 1]), "does not lie on"),
        (MASK, None, "no usable geometry"),
        (MASK.astype("i2") * 256, AFFINE, "id 256, 512"),
        (MASK.astype("i2") - 1, AFFINE, "id -1,"),
        (MASK / 2, AFFINE, "fractions"),
        (np.where(MASK, MASK, np.nan), AFFINE, "NaN"),
    ],
)
def test_label_volumes_that_are_refused(tmp_path, values, affine, cause):
    with pytest.raises(InputError, match=f"a.nii: .*{cause}"):
        read_mask(save_nifti(tmp_path / "a.nii", values, affine), VOLUME, SYNAPSE_LABELS)


def test_one_file_for_each_organ(tmp_path):
    spellings = {"left_kidney": "kidney_left", "right_kidney": "Right Kidney", "gallbladder": "Gall-bladder"}
    for name, value in SYNAPSE_LABELS.items():
        organ = turned((value == MASK) * np.uint8(255 if value % 2 else 1), AFFINE, ORIENTATIONS[value])
        save_nifti(tmp_path / f"{spellings.get(name, name)}.nii.gz", *organ)
    other = save_nifti(tmp_path / "colon.nii.gz", np.ones_like(MASK), AFFINE)
    np.testing.assert_array_equal(read_mask(tmp_path, VOLUME, SYNAPSE_LABELS), MASK)
    (tmp_path / "spleen.nii.gz").unlink()
    with pytest.raises(InputError, match=r"named spleen, .* no label: colon"):
        read_mask(tmp_path, VOLUME, SYNAPSE_LABELS)
    other.unlink()
    np.testing.assert_array_equal(read_mask(tmp_path, VOLUME, SYNAPSE_LABELS), MASK * (MASK != 7))
    (tmp_path / "liver.nii.gz").write_bytes(b"")
    with pytest.raises(InputError, match=r"liver.nii.gz: the file is empty"):
        read_mask(tmp_path, VOLUME, SYNAPSE_LABELS)


@pytest.mark.parametrize("orientation", ORIENTATIONS[::7])
@pytest.mark.parametrize("before_4_11", [False, True])
def test_slicer_segments_in_layers_and_cropped(tmp_path, orientation, before_4_11):
    tumour = ndimage.binary_erosion(MASK == 5)
    segments = [("Tumour", 0, 1), ("spleen", 1, 1), ("Liver", 2 if before_4_11 else 1, 1 if before_4_11 else 2)]
    layers = [tumour, MASK == 7, MASK == 5] if before_4_11 else [tumour, (MASK == 7) + (MASK == 5) * 2]
    fields = {}
    for index, (name, layer, value) in enumerate(segments):
        fields[f"Segment{index}_Name"] = name
        fields |= {} if before_4_11 else {f"Segment{index}_Layer": layer, f"Segment{index}_LabelValue": value}
    cropped = AFFINE @ nibabel.affines.from_matvec(np.eye(3), [2, 5, 0])
    values, affines = zip(*(turned(np.uint8(a[2:-1, 5:-3]), cropped, orientation) for a in layers), strict=True)
    path = save_itk(tmp_path / "a.seg.nrrd", np.stack(values), affines[0], fields)
    expected = np.where(tumour, 9, MASK * np.isin(MASK, [5, 7]))
    np.testing.assert_array_equal(read_mask(path, VOLUME, {"liver": 5, "spleen": 7, "tumour": 9}), expected)
    with pytest.raises(InputError, match=r"named tumor, .*Tumour"):
        read_mask(path, VOLUME, {"liver": 5, "tumor": 9})


def test_slicer_segments_are_matched_by_name_not_value(tmp_path):
    fields = {"Segment0_Name": "liver", "Segment0_Layer": 0, "Segment0_LabelValue": 1}
    path = save_itk(tmp_path / "a.seg.nrrd", np.uint8(MASK == 5), AFFINE, fields)
    np.testing.assert_array_equal(read_mask(path, VOLUME, SYNAPSE_LABELS), MASK * (MASK == 5))


def test_png_is_refused_as_the_mask_of_a_volume(tmp_path):
    create_uint8_image(MASK[..., 0]).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="Save it as NIfTI"):
        read_mask(tmp_path / "a.png", VOLUME, SYNAPSE_LABELS)


def read_image_mask(path, shape, labels=ONE_LABEL, ids=None):
    return read_mask(path, create_blank_image(np.zeros(shape)), labels, ids)


@pytest.mark.parametrize("dtype", [bool, "u1", "i1", "u2", "i4", "u8", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_tiff_masks_are_read_as_stored(tmp_path, dtype, photometric):
    for mask in (generate_blobs(0), np.pad(np.zeros((4, 5), bool), 9, constant_values=True)):
        tifffile.imwrite(tmp_path / "a.tif", mask.astype(dtype), photometric=photometric, compression="zlib")
        for labels in (ONE_LABEL, {"a": 1, "b": 2}):
            np.testing.assert_array_equal(read_image_mask(tmp_path / "a.tif", mask.shape, labels), mask)


def test_the_border_decides_an_ambiguous_polarity(tmp_path):
    mask = np.pad(np.ones((4, 5), bool), 9)
    create_palette_image(mask, [(255, 255, 255), (0, 0, 0)]).save(tmp_path / "black on white.png")
    Image.fromarray(mask).save(tmp_path / "displayed.tif", tiffinfo={262: 0}, compression="group4")
    Image.fromarray(~mask).save(tmp_path / "stored.tif", tiffinfo={262: 0})
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_image_mask(path, mask.shape), mask, path.name)
    mask[0] = True
    Image.fromarray(mask).save(tmp_path / "a.tif", tiffinfo={262: 0})
    with pytest.raises(InputError, match="MinIsWhite"):
        read_image_mask(tmp_path / "a.tif", mask.shape)


def test_empty_masks(tmp_path):
    create_palette_image(np.zeros((4, 5)), [(255, 255, 255), (0, 0, 0)]).save(tmp_path / "index 0.png")
    create_palette_image(np.ones((4, 5)), [(255, 255, 255), (0, 0, 0)]).save(tmp_path / "black.png")
    Image.new("RGBA", (5, 4), (255, 255, 255, 0)).save(tmp_path / "layer.png")
    Image.new("L", (5, 4)).save(tmp_path / "a.jpg")
    for path in tmp_path.iterdir():
        assert not read_image_mask(path, (4, 5)).any(), path.name


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_16_bit_png_masks_keep_the_low_byte(tmp_path, channel_count):
    mask = generate_blobs(0)
    samples = np.dstack([mask] * channel_count).astype(np.uint16)
    if channel_count in (2, 4):
        samples[..., -1] = 65535
    imagecodecs.imwrite(tmp_path / "a.png", samples)
    for labels in (ONE_LABEL, {"a": 1, "b": 2}):
        np.testing.assert_array_equal(read_image_mask(tmp_path / "a.png", mask.shape, labels), mask)


@pytest.mark.parametrize(
    ("peak", "dtype"), [(20, "u1"), (100, "u1"), (200, "u1"), (255, "u1"), (4095, "u2"), (1, "f4")]
)
def test_blurred_masks_are_thresholded_at_half_their_peak(tmp_path, peak, dtype):
    disc = (np.hypot(*np.ogrid[-160:160, -200:200]) < 120).astype(np.float32)
    downscaled = [np.asarray(Image.fromarray(disc).resize((200, 160), method)) for method in Image.Resampling]
    for soft in [ndimage.gaussian_filter(disc[::2, ::2], sigma) for sigma in (0.5, 1, 3, 8)] + downscaled:
        values = (soft * peak if dtype == "f4" else np.rint(soft * peak).clip(0, np.iinfo(dtype).max)).astype(dtype)
        tifffile.imwrite(tmp_path / "a.tif", values)
        assert read_image_mask(tmp_path / "a.tif", soft.shape).sum() == pytest.approx(disc.sum() / 4, rel=0.025)


def test_png_that_was_once_a_jpeg(tmp_path):
    mask = np.pad(generate_blobs(0), 9)
    create_uint8_image(mask * 200).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image_mask(tmp_path / "a.png", mask.shape), mask)


@pytest.mark.parametrize("size", [1, 2, 3, 10])
def test_touching_instances_with_one_dominant_id_are_not_a_blur(tmp_path, size):
    ids = np.pad(np.arange(1, 101).reshape(10, 10).repeat(size, axis=0).repeat(size, axis=1), ((3, 60), (3, 60)))
    ids[-55:-5, -55:-5] = 200
    create_uint8_image(ids).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image_mask(tmp_path / "a.png", ids.shape), ids != 0)


def save_regions(path, *layers):
    def format_region(attributes, points):
        vertices = "".join(f'<Vertex X="{x + 1}" Y="{y + 1}"/>' for x, y in points)
        return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"

    bodies = ("".join(format_region(*region) for region in layer) for layer in layers)
    path.write_text(f"<Annotations>{''.join(f'<Annotation>{body}</Annotation>' for body in bodies)}</Annotations>")
    return path


def test_aperio_shapes_and_negative_regions(tmp_path):
    y, x = np.ogrid[:40, :60]
    hole = ('Type="2" NegativeROA="1"', [(10.5, 25.5), (40.5, 5.5)])
    outer = ('Type="1"', [(2.5, 2.5), (50.5, 30.5)])
    island = ('Type="1"', [(20.5, 12.5), (24.5, 12.5), (20.5, 16.5), (24.5, 16.5)])
    counter = ('Type="5"', [(0, 32), (59, 32), (30, 39)])
    ellipse = ((x - 25.5) / 15) ** 2 + ((y - 15.5) / 10) ** 2 < 1
    expected = np.zeros((40, 60), bool)
    expected[3:31, 3:51] = ~ellipse[3:31, 3:51]
    expected[13:17, 21:25] = True
    for layers in ([[hole, island, outer, counter]], [[outer, hole], [island]], [[outer, island], [hole]]):
        np.testing.assert_array_equal(read_image_mask(save_regions(tmp_path / "a.xml", *layers), (40, 60)), expected)
    path = save_regions(tmp_path / "a.xml", [('Type="2"', hole[1])])
    np.testing.assert_array_equal(read_image_mask(path, (40, 60)), ellipse)
    path.write_text(path.read_text().replace(".", ","))
    np.testing.assert_array_equal(read_image_mask(path, (40, 60)), ellipse)
    assert not read_image_mask(save_regions(path, [hole, island]), (40, 60)).any()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_volume_masks_of_a_rotated_image_are_on_the_stored_grid(tmp_path, orientation):
    stored, exif = np.zeros((12, 20), np.uint8), Image.Exif()
    stored[2:5, 3:9], stored[2, 3], exif[274] = 1, 0, orientation
    Image.fromarray(stored).save(tmp_path / "image.png", exif=exif)
    image = read_image(tmp_path / "image.png", "picture")
    expected = image.pixels[..., 0]
    affine = np.diag([-0.35, -0.35, 1, 1]) @ nibabel.affines.from_matvec(np.eye(3), [3, 2, 0])
    fields = {"Segment0_Name": "lesion", "Segment0_Layer": 0, "Segment0_LabelValue": 1}
    write_mask(tmp_path / "displayed.png", expected, image, ONE_LABEL)
    for path in (
        save_nifti(tmp_path / "a.nii.gz", stored.T[..., None], np.eye(4)),
        save_itk(tmp_path / "a.seg.nrrd", stored[2:5, 3:9].T[..., None], affine, fields),
        tmp_path / "displayed.png",
    ):
        np.testing.assert_array_equal(read_mask(path, image, ONE_LABEL), expected, path.name)
    with pytest.raises(InputError, match="does not lie on"):
        read_mask(save_itk(tmp_path / "a.seg.nrrd", stored[1:].T[..., None], affine, fields), image, ONE_LABEL)


def save_id_masks(directory, values):
    colours = np.random.default_rng(0).integers(1, 256, (256, 3)) * (np.arange(256) > 0)[:, None]
    create_uint8_image(values).save(directory / "grey.png")
    create_uint8_image(values).convert("RGB").save(directory / "rgb.bmp")
    create_palette_image(values, colours).save(directory / "palette.png")
    tifffile.imwrite(directory / "float.tif", values.astype(float))
    save_nifti(directory / "volume.nii", values.T[..., None].astype(np.uint8), np.eye(4))
    return sorted(directory.iterdir())


@pytest.mark.parametrize(
    ("labels", "ignore", "stored", "expected"),
    [
        (ONE_LABEL, 255, [0, 1, 255], [0, 1, 255]),
        (ONE_LABEL, 128, [0, 255, 128], [0, 1, 255]),
        (ONE_LABEL, 2, [0, 1, 2, 7, 255], [0, 1, 255, 1, 1]),
        ({"lesion": 255}, 9, [0, 255, 9], [0, 255, 254]),
        (TWO_LABELS, 255, [0, 3, 7, 255], [0, 3, 7, 255]),
        (TWO_LABELS, 8, [0, 3, 7, 8], [0, 3, 7, 255]),
    ],
)
def test_declared_ignore_id(tmp_path, labels, ignore, stored, expected):
    ids = build_id_map_by_name(labels | {"ignore": ignore}, labels)
    values, expected = (np.tile(np.repeat(row, 4), (6, 1)) for row in (stored, expected))
    for path in save_id_masks(tmp_path, values):
        np.testing.assert_array_equal(read_image_mask(path, values.shape, labels, ids), expected, path.name)


def test_undeclared_255_beside_1_is_refused(tmp_path):
    values, advice = np.tile([0, 0, 1, 1, 255, 255], (4, 1)), r'255.*"ignore": 255'
    for path in save_id_masks(tmp_path, values):
        with pytest.raises(InputError, match=advice):
            read_image_mask(path, values.shape)
    volume_ids = np.select([MASK == 5, MASK == 7], [1, 255]).astype(np.uint8)
    path = save_nifti(tmp_path / "organs/lesion.nii", volume_ids, AFFINE)
    for source in (path, path.parent):
        with pytest.raises(InputError, match=advice):
            read_mask(source, VOLUME, ONE_LABEL)
        np.testing.assert_array_equal(read_mask(source, VOLUME, ONE_LABEL, {1: 1, 255: 255}), volume_ids)


def test_a_region_named_ignore(tmp_path):
    for name, value in (("liver", 5), ("Ignore", 7)):
        save_nifti(tmp_path / f"{name}.nii", np.uint8(value == MASK), AFFINE)
    expected = np.select([MASK == 5, MASK == 7], [5, 255])
    np.testing.assert_array_equal(read_mask(tmp_path, VOLUME, SYNAPSE_LABELS), expected)
