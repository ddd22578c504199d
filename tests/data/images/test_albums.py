"""Each synthetic image has one constant gray level, which identifies it."""

import hashlib
import os
import pickle
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from fedbench._internal.files import Folders
from fedbench.data import album, pictures
from fedbench.errors import UserError
from fedbench.tasks.classification import LabelledImages
from tests.helpers import build_test_experiment

CIFAR = "cifar10/cifar-10-batches-py"


@cache
def get_default_settings(name):
    return build_test_experiment(f"dataset={name}").dataset


@pytest.fixture
def build_population(tmp_path):
    def build_population(name, *settings, client_count=2, seed=0, data=tmp_path):
        overrides = OmegaConf.to_container(OmegaConf.from_dotlist(settings))
        dataset = get_default_settings(name).model_validate(get_default_settings(name).model_dump() | overrides)
        return dataset(client_count, Folders(data, tmp_path / ".cache"), np.random.default_rng(seed))

    return build_population


def save_image(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (10, 12), (level,) * 3).save(path, quality=100)


def get_labels_by_level(*parts):
    joined = LabelledImages.join(parts)
    levels = (joined.images.mean((1, 2, 3)) * 255).round().int().tolist()
    assert len(set(levels)) == len(levels), "an image was assigned twice"
    return dict(zip(levels, joined.labels.tolist(), strict=True))


def get_all_labels(population):
    return get_labels_by_level(population.public, population.test, *population.clients)


@pytest.fixture
def pets(tmp_path):
    for level in range(60):
        save_image(tmp_path / "pets" / ("cat", "dog", "eel")[level % 3] / f"{level}.png", level)
    return tmp_path / "pets"


@pytest.fixture
def celeba(tmp_path):
    """Images 0-9 are training, 10-19 validation and 20-29 test data. Images 0 and 29 show the same person."""
    directory, names = tmp_path / "celeba", [f"{level:06}.jpg" for level in range(30)]
    for level, name in enumerate(names):
        save_image(directory / "img_align_celeba" / name, level)
    attributes = [f"{name} {1 if i < 5 else -1:2} {1 if i % 2 else -1:2}" for i, name in enumerate(names)]
    for file, lines in {
        "list_attr_celeba.txt": ["30", "Bald Male ", *reversed(attributes)],
        "list_eval_partition.txt": [f"{name} {i // 10}" for i, name in enumerate(names)],
        "identity_CelebA.txt": [f"{name} {i % 29}" for i, name in enumerate(names)],
    }.items():
        (directory / file).write_text("\r\n".join([*lines, ""]))
    return directory


@pytest.fixture
def cifar(tmp_path):
    """Two training batches and a test batch of 16 images each."""
    (tmp_path / CIFAR).mkdir(parents=True)
    for index, (name, protocol) in enumerate({"data_batch_1": 2, "data_batch_2": 4, "test_batch": 5}.items()):
        levels = np.arange(16, dtype=np.uint8) + 16 * index
        batch = {"data": levels[:, None].repeat(3072, 1), "labels": (levels % 10).tolist()}
        # The publisher's files name numpy's modules as numpy 1 did.
        content = pickle.dumps(batch, protocol).replace(b"cnumpy._core", b"cnumpy.core")
        (tmp_path / CIFAR / name).write_bytes(content)
    return tmp_path / CIFAR


def create_archive(directory, name):
    return Path(shutil.make_archive(name, "gztar", directory.parent, directory.name))


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "classes"])
def test_every_image_is_assigned_once_with_its_label(build_population, pets, partition):
    population = build_population("image_folder", f"path={pets}", f"partition={partition}", client_count=3)
    assert get_all_labels(population) == {level: level % 3 for level in range(60)}
    assert population.public.labels.bincount().tolist() == [8, 8, 8]
    assert (population.classes, population.shape, population.trait) == (3, (3, 32, 32), None)


def test_seed_changes_only_private_images(build_population, pets):
    settings = "image_folder", f"path={pets}", "samples_per_client=3", "public_samples=7", "test_samples=2"
    first, again, other = (
        build_population(*settings),
        build_population(*settings),
        build_population(*settings, seed=1, client_count=5),
    )
    assert [len(part) for part in (first.public, first.test, *first.clients)] == [7, 2, 3, 3]
    assert torch.equal(first.public.images, other.public.images)
    assert torch.equal(first.clients[0].images, again.clients[0].images)
    assert not torch.equal(first.clients[0].images, other.clients[0].images)


def test_only_selected_images_are_decoded_and_cached(build_population, pets, monkeypatch):
    decoded, read_image = [], pictures.read_image
    monkeypatch.setattr(pictures, "read_image", lambda path, shape: decoded.append(path) or read_image(path, shape))
    settings = "image_folder", f"path={pets}", "samples_per_client=1", "public_samples=3", "test_samples=1"
    for _ in range(2):
        build_population(*settings)
    assert len(decoded) == 6
    assert build_population(*settings, "size=5", "channels=1").shape == (1, 5, 5)
    save_image(decoded[0], 200)
    os.utime(decoded[0], (0, 0))
    assert 200 in get_all_labels(build_population(*settings))


def test_flat_directory_has_one_label_and_two_outputs(build_population, pets):
    population = build_population("image_folder", f"path={pets}/dog")
    assert (set(get_all_labels(population).values()), population.classes) == ({0}, 2)


def test_invalid_directory_raises(build_population, pets, tmp_path):
    save_image(tmp_path / "few/a.png", 0)
    save_image(tmp_path / "few/b.png", 1)
    (tmp_path / "empty").mkdir()
    for settings, message in {
        (): "needs dataset.path",
        (f"path={tmp_path}/absent",): "not a readable directory",
        (f"path={tmp_path}/empty",): "no images",
        (f"path={tmp_path}/few",): "no test images",
        (f"path={tmp_path}",): "too deeply",
        (f"path={pets}", "samples_per_client=25"): "only 24, not 25",
    }.items():
        with pytest.raises(UserError, match=message):
            build_population("image_folder", *settings, client_count=1)
    save_image(pets / "loose.png", 0)
    with pytest.raises(UserError, match=r"loose\.png"):
        build_population("image_folder", f"path={pets}")


@pytest.mark.parametrize("packing", ["directory", "zip", "nested"])
def test_celeba_follows_its_partition_and_excludes_private_identities_from_public(build_population, celeba, packing):
    image_directory = celeba / "img_align_celeba"
    if packing == "zip":
        shutil.make_archive(image_directory, "zip", celeba, image_directory.name)
        shutil.rmtree(image_directory)
    if packing == "nested":
        inner = image_directory.rename(celeba / "inner")
        image_directory.mkdir()
        inner.rename(image_directory / image_directory.name)
    population = build_population("celeba", "samples_per_client=null")
    assert get_labels_by_level(population.public) == {level: level % 2 for level in range(1, 10)}
    assert get_labels_by_level(population.test).keys() == set(range(10, 20))
    assert get_labels_by_level(*population.clients) == {level: level % 2 for level in range(20, 30)}


def test_celeba_accepts_any_attribute_without_identity_file(build_population, celeba):
    (celeba / "identity_CelebA.txt").unlink()
    population = build_population("celeba", "samples_per_client=1", "attribute=Bald")
    assert get_labels_by_level(population.public) == {level: level < 5 for level in range(10)}
    with pytest.raises(UserError, match=r"attribute=male.*Bald Male"):
        build_population("celeba", "attribute=male")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("list_attr_celeba.txt", "000007.jpg -1  1", "000007.jpg -1", "Line 25 .* 2 space-separated fields, not 3"),
        ("list_attr_celeba.txt", "000007.jpg -1  1", "", "no line for '000007.jpg'"),
        ("list_eval_partition.txt", "000007.jpg 0", "000007.jpg train", "Line 8 .* 'train'"),
    ],
)
def test_invalid_celeba_table_reports_its_line(build_population, celeba, file, old, new, message):
    (celeba / file).write_text((celeba / file).read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        build_population("celeba")


def test_missing_celeba_image_is_reported(build_population, celeba):
    (celeba / "img_align_celeba/000003.jpg").unlink()
    with pytest.raises(UserError, match=r"000003\.jpg"):
        build_population("celeba", "samples_per_client=1")
    shutil.make_archive(celeba / "img_align_celeba", "zip", celeba, "img_align_celeba")
    with pytest.raises(UserError, match=r"has no img_align_celeba/000003\.jpg"):
        build_population("celeba", "samples_per_client=1")


@pytest.mark.parametrize("name", ["celeba", "imagenet"])
def test_missing_restricted_dataset_reports_source_and_destination(build_population, name):
    with pytest.raises(UserError, match=f"https://.*{name}/.*FEDBENCH_DATA"):
        build_population(name, data=None)


@pytest.mark.parametrize("archive", [None, "cifar-10-python", "cifar-10-python-subset"])
def test_cifar_training_batches_are_public_and_test_batch_is_split(build_population, cifar, archive):
    if archive:
        create_archive(cifar, cifar.with_name(archive))
        shutil.rmtree(cifar)
    population = build_population("cifar10", "samples_per_client=null", "size=16")
    assert get_all_labels(population) == {level: level % 10 for level in range(48)}
    assert get_labels_by_level(population.public).keys() == set(range(32))
    assert (len(population.test), population.shape) == (4, (3, 16, 16))


def test_cifar_download_is_verified_and_cached(build_population, cifar, web_server):
    served, url = web_server
    archive = create_archive(cifar, served / "cifar")
    settings = "cifar10", "samples_per_client=1", f"url={url}/{archive.name}"
    with pytest.raises(UserError, match=r"checksum.*FEDBENCH_DATA"):
        build_population(*settings, data=None)
    checksum = f"md5='{hashlib.md5(archive.read_bytes()).hexdigest()}'"
    assert len(build_population(*settings, checksum, data=None).public) == 32
    archive.unlink()
    assert len(build_population(*settings, checksum, data=None).public) == 32


def test_cifar_batch_cannot_run_code(build_population, cifar, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (cifar / "test_batch").write_bytes(pickle.dumps(DirectoryCreator()))
    with pytest.raises(UserError, match=r"test_batch.*asks to run"):
        build_population("cifar10")
    assert not (tmp_path / "made").exists()


def test_incomplete_cifar_raises(build_population, cifar):
    (cifar / "test_batch").unlink()
    with pytest.raises(UserError, match="should hold test_batch"):
        build_population("cifar10")
    archive = create_archive(cifar, cifar.with_name("cifar-10-python"))
    archive.write_bytes(archive.read_bytes()[:400])
    with pytest.raises(UserError, match="not a complete tar archive"):
        build_population("cifar10")


@pytest.mark.parametrize("roots", [["images"], ["val"], ["train", "val"]])
def test_imagenet_uses_standard_class_indices(build_population, tmp_path, roots):
    for level in range(20):
        save_image(tmp_path / "imagenet" / roots[level * len(roots) // 20] / f"n0{level % 2}" / f"{level}.JPEG", level)
    settings = "imagenet", "size=8", "samples_per_client=null"
    with pytest.raises(UserError, match=r"2 class directories.*classes\.csv"):
        build_population(*settings)
    (tmp_path / "imagenet/classes.csv").write_text("index,wnid,name\n900,n00,tench\n")
    with pytest.raises(UserError, match="n01 no index"):
        build_population(*settings)
    (tmp_path / "imagenet/classes.csv").write_text('index,wnid,name\n900,n00,tench\n7,n01,"cock, rooster"\n')
    population = build_population(*settings)
    assert (get_all_labels(population), population.classes) == ({i: (900, 7)[i % 2] for i in range(20)}, 1000)
    if "train" in roots:
        assert get_labels_by_level(population.public).keys() == set(range(10))


@pytest.mark.parametrize(
    ("name", "sizes"), [("celeba", [7700, 1000, 1000]), ("cifar10", [10000, 500, 1500]), ("imagenet", [80, 40, 80])]
)
def test_real_subsets_suffice_for_twenty_clients(real_data, tmp_path, name, sizes):
    dataset = get_default_settings(name)
    dataset_album = dataset.album(Folders(real_data, tmp_path))
    if len(dataset_album.labels) > sum(sizes):
        pytest.skip("the data directory has the publisher's full set")
    assert np.bincount(dataset_album.parts).tolist() == sizes
    assert dataset.public_samples >= sizes[album.PUBLIC]
    assert 20 * dataset.samples_per_client <= sizes[album.PRIVATE]
    images = dataset_album[np.arange(4)].images
    assert images.shape[1:] == dataset.shape
    assert 0 <= images.min() < 0.1 < 0.9 < images.max() <= 1
