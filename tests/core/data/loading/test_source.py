"""Image sources, and the agreement of the DALI and Pillow decoders behind them."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image

from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.data.loading.source import decode_batches, has_dali, open_image_source
from greyreid.core.runtime.devices import select_device

needs_dali = pytest.mark.skipif(not has_dali(), reason="DALI is not installed")
for_each_decoder = pytest.mark.parametrize(
    "decoder", [pytest.param("dali", marks=needs_dali), "pillow"]
)


@pytest.fixture(scope="module")
def image_paths(synthetic_dataset):
    return [str(path) for path in sorted(synthetic_dataset.glob("query/*"))]


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, "JPEG", quality=95, exif=exif)


def save_with_malformed_exif(image, path):
    """The orientation is valid, but the resolution is stored as text."""
    tags = struct.pack("<HHHIIHHI4sI", 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags
    image.transpose(Image.Transpose.ROTATE_90).save(path, "JPEG", quality=95, exif=exif)


def save_with_alpha(image, path):
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(path, "PNG")


def save_16_bit_grey(image, path):
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(path, "PNG")


SAVE_FUNCTIONS = {
    **{
        file_type: lambda image, path, file_type=file_type: image.save(path, file_type)
        for file_type in ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
    },
    "progressive": lambda image, path: image.save(path, "JPEG", progressive=True),
    "cmyk": lambda image, path: image.convert("CMYK").save(path, "JPEG", quality=95),
    "palette": lambda image, path: image.quantize(256).save(path, "PNG"),
    "grey": lambda image, path: image.convert("L").save(path, "JPEG"),
    "grey 16-bit": save_16_bit_grey,
    "rgba": save_with_alpha,
    "exif": save_with_exif_rotation,
    "malformed exif": save_with_malformed_exif,
    "truncated exif": lambda image, path: image.save(path, "PNG", exif=b"Exif\0\0II*\0"),
    "xmp": lambda image, path: image.save(
        path, "JPEG", quality=95, xmp=b'<x tiff:Orientation="6"/>'
    ),
}


@for_each_decoder
def test_source_returns_the_images_at_the_indices(image_paths, decoder):
    device, size = select_device(), (32, 16)
    source = open_image_source(np.array(image_paths, object), size, device, decoder)
    index_batches = [np.array([5, 0, 5]), [1, 23, 2], [7]]
    batches = list(source.iter_batches(index_batches))
    for indices, images in zip(index_batches, batches, strict=True):
        expected = np.stack([load_pixels(image_paths[index], size) for index in indices])
        assert (images.dtype, images.device.type) == (torch.uint8, device.type)
        assert np.abs(images.cpu().numpy().astype(int) - expected).mean() < 1
        assert torch.equal(source.get_batch(indices), images)


@for_each_decoder
def test_source_prefetches_a_bounded_number_of_batches(image_paths, decoder):
    source = open_image_source(np.array(image_paths, object), (32, 16), select_device(), decoder)
    index_batches = iter([[0, 1]] * 100)
    batches = source.iter_batches(index_batches)
    next(batches)
    batches.close()
    assert 2 <= 100 - len(list(index_batches)) <= 20


@needs_dali
@pytest.mark.parametrize("file_type", SAVE_FUNCTIONS)
def test_decoders_return_the_same_pixels(image_paths, tmp_path, file_type):
    image, paths = Image.open(image_paths[0]), []
    for size in [(64, 128), (301, 517), (23, 41), (200, 30), (1, 1)]:
        paths.append(str(tmp_path / f"{size[0]} ü.png"))  # the suffix must not select the format
        SAVE_FUNCTIONS[file_type](image.resize(size), paths[-1])
    dali_pixels, pillow_pixels = (
        next(decode_batches([paths], (96, 48), select_device(), decoder)).float().cpu()
        for decoder in ("dali", "pillow")
    )
    assert (dali_pixels - pillow_pixels).abs().mean((1, 2, 3)).max() < 1.5
    expected = image.convert("L" if "grey" in file_type else "RGB").convert("RGB").resize((48, 96))
    assert (pillow_pixels[0] - torch.tensor(np.array(expected))).abs().mean() < 5


@for_each_decoder
def test_corrupt_file_in_a_later_batch_is_named(image_paths, tmp_path, decoder):
    (corrupt_path := tmp_path / "corrupt.jpg").write_bytes(b"\xff\xd8 no image")
    batches = [image_paths[:2], image_paths[:2], [image_paths[0], str(corrupt_path)]]
    with pytest.raises(ValueError, match=r"corrupt\.jpg"):
        list(decode_batches(batches, (32, 16), select_device(), decoder))


@pytest.mark.parametrize("mode", ["F", "I", "LA", "10-bit PGM"])
def test_ambiguous_pixel_format_is_rejected(tmp_path, mode):
    path = tmp_path / "image"
    if "PGM" in mode:
        path.write_bytes(b"P5 2 2 1023 " + bytes(8))
    else:
        Image.new(mode, (2, 2)).save(path, "TIFF")
    with pytest.raises(ValueError, match="save it as an 8-bit PNG"):
        load_pixels(path, (4, 4))


@needs_dali
def test_only_files_that_dali_rejects_fall_back_to_pillow(image_paths, tmp_path, caplog):
    Image.new("1", (8, 8), 1).save(bilevel_path := str(tmp_path / "bilevel.tif"))
    batches = [[path, path] for path in image_paths[:9]]
    expected = list(decode_batches(batches, (48, 24), select_device(), "dali"))
    for index in (2, 3):
        batches[index] = [batches[index][0], bilevel_path]
    actual = list(decode_batches(batches, (48, 24), select_device()))
    assert len(actual) == 9
    assert [i for i in range(9) if not torch.equal(actual[i], expected[i])] == [2, 3]
    assert actual[3][1].min() == 255 and torch.equal(actual[3][0], expected[3][0])
    assert caplog.text.count("DALI cannot decode") == 1
    with pytest.raises(ValueError, match=r"DALI cannot decode .*bilevel\.tif"):
        list(decode_batches(batches, (48, 24), select_device(), "dali"))


@needs_dali
def test_dali_startup_failure_falls_back_to_pillow(image_paths, monkeypatch, caplog):
    def raise_missing_library(pipeline):
        raise RuntimeError("libnvjpeg.so: no such file")

    monkeypatch.setattr("nvidia.dali.Pipeline.build", raise_missing_library)
    batches, cpu = [[path] for path in image_paths[:5]], torch.device("cpu")
    actual, expected = (
        list(decode_batches(batches, (32, 16), cpu, name)) for name in ("auto", "pillow")
    )
    torch.testing.assert_close(actual, expected)
    assert "libnvjpeg.so" in caplog.text
    with pytest.raises(ValueError, match="DALI failed to start"):
        next(decode_batches(batches, (32, 16), cpu, "dali"))
