import hashlib
import math
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch

from fedbench._internal.files import Folders
from fedbench.data.speech import settings
from fedbench.data.speech.audio import SAMPLE_RATE, read_audio
from fedbench.errors import UserError

NO_DOWNLOAD = {"url": "", "sha256": ""}
KALDI = {"wav.scp": "01 audio/a b.wav\n", "utt2spk": "01\t007\n", "text": "01 HI THERE\n", "audio/a b.wav": ""}
TREE = {"19/198/19-198.trans.txt": "19-198-0001 HI THERE\n19-198-0000\n", "19/198/._19-198.trans.txt": "x y"} | {
    f"19/198/19-198-000{number}.flac": "" for number in range(2)
}


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def write_archive(directory, archive, root_name="."):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(directory, root_name)
    return archive


def list_utterances(corpus):
    return [(utterance.name, utterance.speaker, utterance.text) for utterance in corpus.utterances]


def read_user_corpus(path):
    return settings.SpeechFiles(path=str(path)).read_corpus(Folders(None, path))


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path / "data", tmp_path / "cache")


@pytest.mark.parametrize(
    ("dataset", "speakers", "utterances"),
    [
        (settings.Speechocean762(**NO_DOWNLOAD), 220, 4400),
        (settings.An4(), 84, 1078),
        (settings.SpeechCommands(**NO_DOWNLOAD), 209, 3474),
        (settings.LibriSpeech(**NO_DOWNLOAD), 28, 280),
    ],
)
def test_real_corpora_are_read_completely(real_data, tmp_path, dataset, speakers, utterances):
    corpus = dataset.read_corpus(Folders(real_data, tmp_path))
    assert len({utterance.speaker for utterance in corpus.utterances}) == speakers
    assert len(corpus.utterances) == utterances
    assert all(utterance.text and "<" not in utterance.text for utterance in corpus.utterances)
    assert corpus.credit and read_audio(corpus.utterances[-1]).std() > 0


@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_timit_is_read_in_upper_or_lower_case(folders, case):
    for name in ("train/dr1/fcjf0/sa1", "train/dr1/fcjf0/sx37", "test/dr2/mabc0/sa1"):
        write_files(
            folders.data / "timit", {case(f"timit/{name}.txt"): "0 800 Made up.\n", case(f"timit/{name}.phn"): "0 1 h#"}
        )
        soundfile.write(folders.data / "timit" / case(f"timit/{name}.wav"), np.zeros(800), SAMPLE_RATE, format="NIST")
    corpus = settings.Timit().read_corpus(folders)
    assert [name for name, *_ in list_utterances(corpus)] == ["fcjf0_sa1", "fcjf0_sx37", "mabc0_sa1"]
    assert len(read_audio(corpus.utterances[0])) == 800
    assert list_utterances(settings.Timit(dialect_sentences=False).read_corpus(folders)) == [
        ("fcjf0_sx37", "fcjf0", "Made up.")
    ]


def test_an4_is_read_from_sphere_files(folders):
    files = {
        "etc/an4_train.fileids": "an4_clstk/fa/an1-fa-b\n",
        "etc/an4_train.transcription": "<s> YES </s> (an1-fa-b)\n",
        "etc/an4_test.fileids": "an4test_clstk/mb/an2-mb-b\n",
        "etc/an4_test.transcription": "GO ON (an2-mb-b)\n",
        "wav/an4_clstk/fa/an1-fa-b.sph": "",
        "wav/an4test_clstk/mb/an2-mb-b.sph": "",
    }
    write_files(folders.data / "an4", files)
    assert list_utterances(settings.An4().read_corpus(folders)) == [
        ("an1-fa-b", "fa", "YES"),
        ("an2-mb-b", "mb", "GO ON"),
    ]


def test_librispeech_subsets_are_deduplicated(folders):
    other = {"dev-clean/84/1/84-1.trans.txt": "84-1-0 A", "dev-clean/84/1/84-1-0.flac": ""}
    for subset in ("train-clean-5", "train-clean-100"):
        write_files(write_files(folders.data / "LibriSpeech", other) / subset, TREE)
    corpus = settings.LibriSpeech(**NO_DOWNLOAD).read_corpus(folders)
    assert [utterance.speaker for utterance in corpus.utterances] == ["19", "19", "84"]


def test_speech_commands_download_is_verified_and_cached(folders, tmp_path, web_server):
    served, address = web_server
    names = ["yes/0a_nohash_0.wav", "no/0a_nohash_0.wav", "_unknown_/0b_nohash_0.wav", "_background_noise_/tap.wav"]
    archive = write_archive(
        write_files(tmp_path / "full", dict.fromkeys([*names, "LICENSE"], "")), served / "words.tar.gz"
    )
    with pytest.raises(UserError, match=r"checksum differs.*speech_commands/ under FEDBENCH_DATA"):
        settings.SpeechCommands(url=f"{address}/words.tar.gz", sha256="0").read_corpus(folders)
    dataset = settings.SpeechCommands(
        url=f"{address}/words.tar.gz", sha256=hashlib.sha256(archive.read_bytes()).hexdigest()
    )
    corpus = dataset.read_corpus(folders)
    archive.unlink()
    assert list_utterances(corpus) == [("no/0a_nohash_0", "0a", "no"), ("yes/0a_nohash_0", "0a", "yes")]
    assert dataset.read_corpus(folders) == corpus


def test_concurrent_jobs_share_one_unpacked_copy(folders, tmp_path):
    archive = write_archive(
        write_files(tmp_path / "tree", TREE), folders.data / "librispeech_mini/a.tgz", "LibriSpeech/dev"
    )
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(settings.LibriSpeech(**NO_DOWNLOAD).read_corpus, [folders] * 3)
    assert others == [first, first] and first.utterances[0].path.is_relative_to(folders.cache)
    assert list(archive.parent.iterdir()) == [archive]


@pytest.mark.parametrize(("root_name", "kept_bytes"), [("../outside", None), ("an4", 200)])
def test_escaping_or_truncated_archive_leaves_no_files(folders, tmp_path, root_name, kept_bytes):
    archive = write_archive(write_files(tmp_path / "tree", TREE), folders.data / "an4.tar.gz", root_name)
    archive.write_bytes(archive.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=r"an4\.tar\.gz cannot be unpacked"):
        settings.An4().read_corpus(folders)
    assert not [path for path in (folders.cache / "speech").iterdir() if path.is_dir()]


@pytest.mark.parametrize(("dataset", "source"), [(settings.An4(), "cmusphinx"), (settings.Timit(), "LDC93S1")])
def test_missing_corpus_reports_source_and_destination(folders, dataset, source):
    with pytest.raises(UserError, match=f"{source}.*FEDBENCH_DATA"):
        dataset.read_corpus(folders)


def test_kaldi_paths_resolve_against_parent_directories(tmp_path):
    write_files(tmp_path / "data/train", KALDI).joinpath("audio").rename(tmp_path / "audio")
    assert (
        list_utterances(read_user_corpus(tmp_path / "data/train"))
        == list_utterances(read_user_corpus(tmp_path / "data"))
        == [("01", "007", "HI THERE")]
    )


def test_kaldi_segments_become_spans(tmp_path):
    write_files(
        tmp_path, KALDI | {"segments": "a 01 0 1.5\nb 01 1.5 -1\n", "utt2spk": "a x\nb y\n", "text": "a HI\nb\n"}
    )
    assert [(item.text, item.span) for item in read_user_corpus(tmp_path).utterances] == [
        ("HI", (0, 1.5)),
        ("", (1.5, math.inf)),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wav.scp": "01 touch ran |\n"}, "gives a command for 01"),
        ({"wav.scp": "01 gone.wav\n"}, r"gone\.wav"),
        ({"wav.scp": ""}, "lists no recordings"),
        ({"utt2spk": "1 007\n"}, "no speaker for 01"),
        ({"utt2spk": "01 a\n01 b\n"}, "Line 2 .* lists 01 again"),
        ({"text": ""}, "no line for 01"),
        ({"segments": "01 02 0 1\n"}, "from 02"),
        ({"segments": "01 01 2 1\n"}, "a later end"),
        ({"segments": "01 01 0 1 1\n"}, "no channel"),
    ],
)
def test_invalid_kaldi_directory_raises(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(write_files(tmp_path, KALDI | change))
    with pytest.raises(UserError, match=message):
        read_user_corpus(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_librispeech_layout_is_detected(tmp_path):
    assert list_utterances(read_user_corpus(write_files(tmp_path, TREE))) == [
        ("19-198-0000", "19", ""),
        ("19-198-0001", "19", "HI THERE"),
    ]
    (tmp_path / "19/198/19-198-0001.flac").unlink()
    with pytest.raises(UserError, match="lists 19-198-0001, but there is no such recording"):
        read_user_corpus(tmp_path)


def test_csv_manifest_is_read_directly_or_from_its_directory(tmp_path):
    rows = f"Text;Speaker;Path\nhi, you;007;my audio\\a.wav\n;007;{tmp_path}/b.wav\n;007;./b.wav\n"
    write_files(tmp_path, {"list.CSV": rows, "answers.csv": "path,transcript\n", "my audio/a.wav": "", "b.wav": ""})
    assert list_utterances(read_user_corpus(tmp_path)) == [("b.wav", "007", ""), ("my audio/a.wav", "007", "hi, you")]
    assert read_user_corpus(tmp_path / "list.CSV") == read_user_corpus(tmp_path)
    with pytest.raises(UserError, match=r"several manifests: list\.CSV, more\.csv"):
        read_user_corpus(write_files(tmp_path, {"more.csv": rows}))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.wav,ann,hi", r"names gone\.wav"),
        ("b.wav,,hi", "has no speaker"),
        ("b.wav,Ann,hi", "one spelling"),
        ("a.wav,bob,hi", "than row 2"),
    ],
)
def test_invalid_csv_row_is_reported(tmp_path, row, message):
    write_files(tmp_path, {"list.csv": f"path,speaker,text\na.wav,ann,hi\n{row}\n", "a.wav": "", "b.wav": ""})
    with pytest.raises(UserError, match=rf"Row 3 of .*list\.csv .*{message}"):
        read_user_corpus(tmp_path)


def test_path_without_corpus_lists_supported_layouts(tmp_path, folders):
    with pytest.raises(UserError, match=r"needs dataset\.path"):
        settings.SpeechFiles().read_corpus(folders)
    with pytest.raises(UserError, match="does not exist"):
        read_user_corpus(tmp_path / "gone")
    with pytest.raises(UserError, match="not a Kaldi data directory"):
        read_user_corpus(tmp_path)
    with pytest.raises(UserError, match="columns path, speaker, text"):
        read_user_corpus(write_files(tmp_path, {"list.csv": "a.wav,ann,hi\n"}))


def test_synthetic_speech_is_deterministic(tmp_path):
    first, again, other = (
        settings.SyntheticSpeech(speakers=3, recordings=2, seed=seed).read_corpus(Folders(None, tmp_path / name))
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert list_utterances(first) == list_utterances(again) != list_utterances(other)
    assert [speaker for _, speaker, _ in list_utterances(first)] == ["s000", "s000", "s001", "s001", "s002", "s002"]
    for utterance, repeated in zip(first.utterances, again.utterances, strict=True):
        assert torch.equal(read_audio(utterance), read_audio(repeated))
        assert 0.5 < len(read_audio(utterance)) / SAMPLE_RATE < 2
