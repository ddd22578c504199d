import gzip
import hashlib
import shutil

import numpy as np
import pytest

from fedbench._internal.files import Folders
from fedbench.data.images import mnist
from fedbench.data.images.att import read_att
from fedbench.errors import UserError
from tests.helpers import build_test_experiment


@pytest.mark.parametrize("root", ["att_faces", "."])
def test_att_download_is_cached_with_or_without_wrapper_directory(made_up_faces, web_server, tmp_path, root):
    (data, checksum), (served, url) = made_up_faces, web_server
    shutil.make_archive(served / "faces", "zip", data / root)
    folders = Folders(None, tmp_path / "cache")
    downloaded = read_att(folders, f"{url}/faces.zip", checksum)
    (served / "faces.zip").unlink()
    assert np.array_equal(downloaded, read_att(folders, f"{url}/faces.zip", checksum))
    assert np.array_equal(downloaded, read_att(Folders(data, tmp_path), "", checksum))


@pytest.mark.parametrize(("defect", "message"), [("absent", "404"), ("truncated", "zip"), ("altered", "checksum")])
def test_invalid_download_raises_and_is_deleted(made_up_faces, web_server, tmp_path, defect, message):
    (data, checksum), (served, url) = made_up_faces, web_server
    if defect != "absent":
        shutil.make_archive(served / "faces", "zip", data)
    if defect == "truncated":
        (served / "faces.zip").write_bytes((served / "faces.zip").read_bytes()[:5000])
    with pytest.raises(UserError, match=f"{message}.*FEDBENCH_DATA"):
        read_att(Folders(None, tmp_path / "cache"), f"{url}/faces.zip", "0" if defect == "altered" else checksum)
    assert not list((tmp_path / "cache").iterdir())


def test_missing_or_corrupt_att_image_is_reported(made_up_faces, tmp_path):
    data, checksum = made_up_faces
    shutil.copytree(data, tmp_path / "data")
    image = tmp_path / "data/att_faces/s7/3.pgm"
    for damage in (lambda: image.write_bytes(image.read_bytes()[:500]), image.unlink):
        damage()
        with pytest.raises(UserError, match=r"s7.3\.pgm"):
            read_att(Folders(tmp_path / "data", tmp_path), "", checksum)


def test_mnist_download_is_verified(web_server, tmp_path, monkeypatch):
    served, url = web_server
    for name in mnist.SHA256:
        content = gzip.compress(bytes(16) + bytes([255]) * 784 if "images" in name else bytes(8) + bytes([7]))
        (served / f"{name}.gz").write_bytes(content)
    folders = Folders(None, tmp_path / "cache")
    with pytest.raises(UserError, match="checksum"):
        mnist.read_mnist(folders, url)
    checksums = {name: hashlib.sha256((served / f"{name}.gz").read_bytes()).hexdigest() for name in mnist.SHA256}
    monkeypatch.setattr(mnist, "SHA256", checksums)
    train, _ = mnist.read_mnist(folders, url)
    assert (train.labels.tolist(), train.images.min()) == ([7], 1)


def test_real_files_match_configured_checksums(real_data, tmp_path):
    folders = Folders(real_data, tmp_path)
    assert read_att(folders, "", build_test_experiment("dataset=att").dataset.pixels_sha256).shape == (400, 112, 92)
    assert [len(part) for part in mnist.read_mnist(folders, "")] == [60_000, 10_000]


def test_glasses_labels_match_their_source(real_data):
    settings = build_test_experiment("dataset=att").dataset
    listed = settings.sometimes_glasses | dict.fromkeys(settings.always_glasses, range(1, 11))
    table = np.loadtxt(real_data / "att_faces/glasses.csv", delimiter=",", skiprows=1, dtype=int)
    assert all((image in listed.get(subject, ())) == glasses for subject, image, glasses in table)
