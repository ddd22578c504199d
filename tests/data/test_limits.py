"""Size limits and path handling in the readers of audio and archives."""

import io
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest
import soundfile

from fedbench._internal.files import Folders
from fedbench.data.images import celeba, cifar10
from fedbench.data.speech import audio, published_corpus
from fedbench.data.speech.corpus import Utterance
from fedbench.data.speech.speech_files import read_speech_files
from fedbench.errors import UserError
from fedbench.services.recorded import RecordedAnswers

CORPUS = published_corpus.PublishedCorpus(("corpus",), "wav.scp", lambda root: [], "Get it", "")


def write_archive(path, *members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, attributes in members:
            member = tarfile.TarInfo(name)
            for key, value in attributes.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    return path


@pytest.mark.parametrize(("on_disk", "listed"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize(
    "index",
    [{"a.csv": "path,speaker,text\n{},s,hi"}, {"wav.scp": "u {}", "text": "u hi", "utt2spk": "u s"}],
    ids=["csv", "kaldi"],
)
def test_file_is_found_under_either_unicode_normalization(tmp_path, index, on_disk, listed):
    (recording := tmp_path / unicodedata.normalize(on_disk, "zoé 1.wav")).touch()
    for name, content in index.items():
        (tmp_path / name).write_text(content.format(unicodedata.normalize(listed, "zoé 1.wav")), "utf-8")
    (utterance,) = read_speech_files(tmp_path).utterances
    assert utterance.path.samefile(recording)


def test_nul_in_recorded_path_reports_its_row(tmp_path):
    (tmp_path / "answers.csv").write_text("path,transcript\na.wav\0,hi\n")
    with pytest.raises(UserError, match=r"Row 2 of .*answers\.csv.*NUL"):
        RecordedAnswers(tmp_path / "answers.csv")


def test_decoded_size_limit_counts_every_channel(tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "MAX_DECODED_BYTES", 4 * 16_000)
    for channels in (1, 8):
        soundfile.write(tmp_path / f"{channels}.flac", np.zeros((16_000, channels)), 16_000)
    assert len(audio.read_audio(Utterance("u", "s", "", tmp_path / "1.flac"))) == 16_000
    with pytest.raises(UserError, match=r"8\.flac takes .* the limit is"):
        audio.read_audio(Utterance("u", "s", "", tmp_path / "8.flac"))


@pytest.mark.parametrize("members", [[("wav.scp", {"size": 10**6})], [("wav.scp", {})] * 200], ids=["large", "many"])
def test_archive_over_size_limit_leaves_no_files(tmp_path, monkeypatch, members):
    monkeypatch.setattr(published_corpus, "EXTRA_BYTES", 0)
    write_archive(tmp_path / "corpus.tgz", *members)
    with pytest.raises(UserError, match=r"corpus\.tgz takes .* the limit is"):
        CORPUS.read(Folders(tmp_path, tmp_path / "cache"))
    assert not list(tmp_path.rglob("wav.scp"))


@pytest.mark.parametrize("link_type", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_archive_cannot_write_through_a_link(tmp_path, link_type):
    (outside := tmp_path / "mine.txt").write_text("mine")
    members = [("wav.scp", {"type": link_type, "linkname": str(outside)}), ("wav.scp", {"size": 9})]
    write_archive(tmp_path / "corpus.tgz", *members)
    with pytest.raises(UserError, match="cannot be unpacked"):
        CORPUS.read(Folders(tmp_path, tmp_path / "cache"))
    assert outside.read_text() == "mine"


def test_oversized_cifar_batch_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(cifar10, "MAX_MEMBER_BYTES", 100)
    write_archive(tmp_path / "cifar10" / cifar10.ARCHIVE, ("test_batch", {"size": 101}))
    with pytest.raises(UserError, match=r"test_batch in .* the limit is"):
        cifar10.read_cifar10(Folders(tmp_path, tmp_path / "cache"), "", "", (3, 32, 32))


def test_oversized_celeba_image_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(celeba, "MAX_MEMBER_BYTES", 100)
    (directory := tmp_path / "celeba").mkdir()
    (directory / celeba.PARTITION).write_text("1.jpg 0\n")
    (directory / celeba.ATTRIBUTES).write_text("1\nMale\n1.jpg 1\n")
    with zipfile.ZipFile(directory / f"{celeba.IMAGES}.zip", "w") as archive:
        archive.writestr(f"{celeba.IMAGES}/1.jpg", bytes(101))
    with pytest.raises(UserError, match=r"1\.jpg in .* the limit is"):
        celeba.read_celeba(Folders(tmp_path, tmp_path / "cache"), "Male", (3, 8, 8)).read(np.array([0]))
