import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from fedbench.data.pictures import fit_images, read_images
from fedbench.errors import UserError

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 3), dtype=np.uint8)
COLOR, GRAY = Image.fromarray(PIXELS), Image.fromarray(PIXELS[..., 0])
IMAGE = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("color.PNG", COLOR, IMAGE),
        ("color.bmp", COLOR, IMAGE),
        ("alpha.png", COLOR.convert("RGBA"), IMAGE),
        ("palette.png", COLOR.quantize(), IMAGE),
        ("print.tif", COLOR.convert("CMYK"), IMAGE),
        ("gray.png", GRAY, IMAGE[:1]),
        ("gray_alpha.png", GRAY.convert("LA"), IMAGE[:1]),
        *((f"deep.{suffix}", Image.fromarray(PIXELS[..., 0] * np.uint16(257)), IMAGE[:1]) for suffix in ("png", "pgm")),
        ("float.tiff", Image.fromarray(IMAGE[0].numpy()), IMAGE[:1]),
    ],
)
def test_every_image_mode_keeps_its_values(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    torch.testing.assert_close(read_images(tmp_path, (3, 6, 4))[0], expected.expand(3, -1, -1))


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    COLOR.rotate(90, expand=True).save(tmp_path / "sideways.png", exif=exif)
    assert torch.equal(read_images(tmp_path, (3, 6, 4))[0], IMAGE)


def test_images_are_read_in_name_order_and_other_files_are_skipped(tmp_path):
    for name, size, level in (("b.png", (30, 9), 102), ("a.JPG", (2, 5), 0), ("c.png", (8, 8), 255)):
        Image.new("L", size, level).save(tmp_path / name)
    for unrelated in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt"):
        (tmp_path / unrelated).write_text("unrelated")
    (tmp_path / "older.png").mkdir()
    expected = torch.tensor([0, 0.4, 1]).view(3, 1, 1, 1).expand(3, 1, 8, 8)
    torch.testing.assert_close(read_images(tmp_path, (1, 8, 8)), expected)


def test_corrupt_image_error_names_the_file(tmp_path):
    path = tmp_path / "broken.png"
    COLOR.save(path)
    for content in (path.read_bytes()[:70], b"", b"text"):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"broken\.png"):
            read_images(tmp_path, (3, 6, 4))


def test_avif_is_read_and_heic_raises(tmp_path):
    GRAY.save(tmp_path / "a.avif", quality=100)
    torch.testing.assert_close(read_images(tmp_path, (1, 6, 4))[0], IMAGE[:1], rtol=0, atol=2 / 255)
    (tmp_path / "b.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(UserError, match=r"b\.heic is not an image"):
        read_images(tmp_path, (1, 6, 4))


@pytest.mark.filterwarnings("ignore")
def test_corrupt_exif_is_read_or_raises_user_error(tmp_path):
    exif, path, rng = Image.Exif(), tmp_path / "photo.jpg", np.random.default_rng(0)
    exif[ExifTags.Base.Orientation] = 6
    COLOR.save(path, exif=exif)
    content = path.read_bytes()
    for offset in range(60):  # up to the end of the EXIF block
        for value in (0, rng.integers(256)):
            path.write_bytes(content[:offset] + bytes([value]) + content[offset + 1 :])
            try:
                assert read_images(tmp_path, (3, 6, 4)).shape == (1, 3, 6, 4)
            except UserError as error:
                assert "photo.jpg" in str(error)


def test_pixel_limit_is_checked_from_the_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(UserError, match=r"huge\.pgm.*limit of 178956970 pixels"):
        read_images(tmp_path, (1, 6, 4))


def test_float_values_outside_unit_range_raise(tmp_path):
    GRAY.convert("F").save(tmp_path / "scan.tif")
    with pytest.raises(UserError, match=r"scan\.tif.*between 0 and 1"):
        read_images(tmp_path, (1, 6, 4))


@pytest.mark.parametrize(("name", "message"), [(".", "no images"), ("absent", "not a readable directory")])
def test_directory_without_images_raises(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        read_images(tmp_path / name, (3, 6, 4))


def test_fit_images_crops_the_center_without_resampling():
    assert torch.equal(fit_images(IMAGE[None], (3, 4, 4))[0], IMAGE[:, 1:5])
    assert torch.equal(fit_images(IMAGE[None], (3, 6, 2))[0], IMAGE[:, :, 1:3])


def test_fit_images_resizes_and_converts_like_pillow():
    expected = np.asarray(COLOR.resize((2, 3), Image.Resampling.BILINEAR).convert("L")) / 255
    assert np.allclose(fit_images(IMAGE[None], (1, 3, 2))[0, 0], expected, atol=2 / 255)
