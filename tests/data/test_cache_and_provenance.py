import hashlib
import os
import shutil
from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from fedbench._internal.files import Folders
from fedbench._internal.provenance import collect_provenance
from fedbench.data.file_cache import check_digest, download_file
from fedbench.data.images.image_directory import read_image_directory
from fedbench.data.pictures import read_images
from fedbench.data.speech.features import load_speech
from fedbench.data.speech.settings import SpeechCommands, SyntheticSpeech
from fedbench.data.speech.speech_files import read_speech_files


def write_files(root, *names):
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".wav":
            soundfile.write(path, np.random.default_rng(0).uniform(-1, 1, 800), 16_000)
        elif path.suffix == ".bmp":
            Image.new("L", (4, 4), 0).save(path)
        else:
            path.touch()


def get_snapshot(directory):
    return {path: path.stat().st_ctime_ns for path in (directory, *directory.rglob("*"))}


def zero_last_bytes(path):
    """Keep the size and the modification time."""
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture(params=["synthetic", "archive", "download"])
def read_corpus(request, tmp_path, web_server):
    served, url = web_server
    write_files(tmp_path / "tree", "yes/a_nohash_0.wav", "no/b_nohash_0.wav")
    shutil.make_archive(served / "speech_commands", "tar", tmp_path / "tree")
    checksum = hashlib.sha256((served / "speech_commands.tar").read_bytes()).hexdigest()
    dataset = SpeechCommands(url=f"{url}/speech_commands.tar", sha256=checksum)
    if request.param == "synthetic":
        dataset = SyntheticSpeech(speakers=2, recordings=1)
    return partial(dataset.read_corpus, Folders(served if request.param == "archive" else None, tmp_path / "cache"))


@pytest.mark.parametrize("damage", [zero_last_bytes, os.unlink, lambda path: shutil.rmtree(path.parent)])
def test_corrupt_cached_corpus_is_rebuilt(read_corpus, damage):
    path = read_corpus().utterances[0].path
    expected = path.read_bytes()
    damage(path)
    assert read_corpus().utterances[0].path.read_bytes() == expected


def test_warm_cache_is_neither_written_nor_recorded_as_input(read_corpus, tmp_path):
    cache = tmp_path / "cache"
    load_speech(read_corpus().utterances, cache)
    for path in cache.rglob("*"):
        path.chmod(path.stat().st_mode)  # changes st_ctime, as making the cache read-only does
    snapshot = get_snapshot(cache)
    with collect_provenance() as provenance:
        load_speech(read_corpus().utterances, cache)
    assert get_snapshot(cache) == snapshot
    assert not any(path.is_relative_to(cache) for path in provenance.input_files)


def test_corrupt_cached_download_is_replaced(web_server, tmp_path):
    (served, url), content = web_server, b"data" * 200
    (served / "file").write_bytes(content)
    verify = partial(check_digest, expected=hashlib.sha256(content).hexdigest())
    zero_last_bytes(download_file(f"{url}/file", tmp_path / "file", verify, ""))
    assert download_file(f"{url}/file", tmp_path / "file", verify, "").read_bytes() == content


def test_changed_file_with_same_size_and_mtime_is_decoded_again(tmp_path):
    write_files(tmp_path, "a.wav")
    (tmp_path / "list.csv").write_text("path,speaker,text\na.wav,s,hi\n")
    (tmp_path / "images").mkdir()
    Image.new("L", (32, 32), 255).save(tmp_path / "images/a.bmp")

    def read_tensors():
        speech = load_speech(read_speech_files(tmp_path / "list.csv").utterances, tmp_path / "cache")
        album = read_image_directory(tmp_path / "images", (1, 32, 32), tmp_path / "cache")
        return speech.recordings[0].features, album.read(np.array([0]))

    before = read_tensors()
    for name in ("a.wav", "images/a.bmp"):
        zero_last_bytes(tmp_path / name)
    assert not any(map(torch.equal, before, read_tensors(), strict=True))


def test_skipped_images_and_link_targets_are_recorded_with_cold_or_warm_cache(tmp_path):
    root, skipped = tmp_path / "images", ["notes.txt", "cat/b.psd", "cat/.c.bmp"]
    write_files(root, "cat/a.bmp", "cat/more/d.bmp", "dog/._a.bmp", ".DS_Store", "../outside.bmp", *skipped)
    (root / "cat/link.bmp").symlink_to(tmp_path / "outside.bmp")
    for _ in range(2):
        with collect_provenance() as provenance:
            read_image_directory(root, (1, 4, 4), tmp_path / "cache").read(np.array([0, 1]))
        assert provenance.skipped_files.keys() == {str(root / name) for name in (*skipped, "cat/more", "dog")}
        assert {root, tmp_path / "outside.bmp"} <= provenance.input_files
    with collect_provenance() as provenance:
        read_images(root / "cat", (1, 4, 4))
    assert provenance.skipped_files.keys() == {str(root / "cat" / name) for name in ("b.psd", ".c.bmp", "more")}


def test_manifest_audio_and_unused_files_are_recorded(tmp_path):
    root = tmp_path / "corpus"
    write_files(root, "audio/a.wav", "audio/unlisted.wav", "notes.txt", "../outside.wav")
    (root / "link.wav").symlink_to(tmp_path / "outside.wav")
    (root / "list.csv").write_text("path,speaker,text\naudio/a.wav,s,hi\nlink.wav,s,hi\n")
    with collect_provenance() as provenance:
        read_speech_files(root)
    assert provenance.skipped_files.keys() == {str(root / "audio/unlisted.wav"), str(root / "notes.txt")}
    assert {root / "audio/a.wav", tmp_path / "outside.wav"} <= provenance.input_files


def test_skipped_archive_members_are_recorded_with_cold_or_warm_cache(tmp_path):
    write_files(tmp_path / "tree", "yes/a_nohash_0.wav", "yes/misnamed.wav", "LICENSE")
    shutil.make_archive(tmp_path / "speech_commands", "tar", tmp_path / "tree")
    for _ in range(2):
        with collect_provenance() as provenance:
            SpeechCommands(url="", sha256="").read_corpus(Folders(tmp_path, tmp_path / "cache"))
        assert provenance.skipped_files.keys() == {str(tmp_path / "speech_commands.tar/yes/misnamed.wav")}
        assert provenance.input_files == {tmp_path / "speech_commands.tar"}
