import json

import numpy as np
import pytest
import soundfile

from fedbench._internal.files import Folders
from fedbench.data.speech.audio import read_audio
from fedbench.data.speech.features import load_speech
from fedbench.data.speech.settings import SpeechFiles
from fedbench.data.speech.speech_files import read_speech_files
from fedbench.errors import UserError


def write_audio(path, *frequencies, rate=8000):
    """Write two seconds with one tone in item channel."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.5 * np.sin(2 * np.pi * np.outer(np.arange(2 * rate) / rate, frequencies or [440])), rate)


def read_fields(source, *names):
    return [tuple(getattr(item, name) for name in names) for item in read_speech_files(source).utterances]


@pytest.mark.parametrize("source", ["release/en/validated.tsv", "release/en", "release", "."])
def test_common_voice_release_is_read(tmp_path, source):
    sentences = ['"Tea is ready.', "The kettle is on.", 'Come and get it."']
    lines = ["client_id\tpath\tsentence_id\tsentence\tup_votes\tage\n"]
    for index, sentence in enumerate(sentences):
        write_audio(tmp_path / f"release/en/clips/{index}.mp3", rate=48_000)
        lines.append(f"s{index}\t{index}.mp3\tf00\t{sentence}\t2\t\n")
    (tmp_path / "release/en/validated.tsv").write_text("".join(lines))
    (tmp_path / "release/en/train.tsv").write_text("".join(lines[:2]))
    assert read_fields(tmp_path / source, "speaker", "text") == list(zip(["s0", "s1", "s2"], sentences, strict=True))
    assert len(read_audio(read_speech_files(tmp_path / source).utterances[0])) == 32_000


@pytest.mark.parametrize("speaker_field", ["speaker", "speaker_id", "label"])
@pytest.mark.parametrize("source", ["train.json", "."])
def test_nemo_manifest_is_read(tmp_path, speaker_field, source):
    for name in ("a.wav", "b.wav"):
        write_audio(tmp_path / name)
    records = [
        {"audio_filepath": "a.wav", "duration": 0.5, "text": "first"},
        {"audio_filepath": "a.wav", "offset": 0.5, "duration": 1, "text": "second"},
        {"audio_filepath": str(tmp_path / "b.wav"), "offset": 0, "duration": 1.98, "text": ""},
    ]
    (tmp_path / "train.json").write_text("".join(f"{json.dumps(item | {speaker_field: 7})}\n" for item in records))
    assert read_fields(tmp_path / source, "name", "speaker", "text", "span") == [
        ("a.wav@0.000-0.500", "7", "first", (0, 0.5)),
        ("a.wav@0.500-1.500", "7", "second", (0.5, 1.5)),
        ("b.wav", "7", "", None),
    ]


SPEECHBRAIN_JSON = {
    "u0": {"wav": "{data_root}/a.wav", "length": 2, "spk_id": "s", "words": "ALL"},
    "u1": {"wav": {"file": "{data_root}/a.wav", "start": 4000, "stop": 8000}, "spk_id": "s", "words": "PART"},
}
SPEECHBRAIN_CSV = "ID, duration, wav, start, stop, spk_id, wrd\nu0,2,$data_root/a.wav,0,0,s,ALL\nu1,{},s,PART\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.json", json.dumps(SPEECHBRAIN_JSON, indent=2)),
        ("train.csv", SPEECHBRAIN_CSV.format("2,$data_root/a.wav,4000,8000")),
        ("train.csv", SPEECHBRAIN_CSV.format('"0,5",${data_folder}/a.wav,0.5,1.0')),
    ],
    ids=["json", "samples", "seconds"],
)
def test_speechbrain_manifest_is_read(tmp_path, name, content):
    write_audio(tmp_path / "a.wav")
    (manifest := tmp_path / "save" / name).parent.mkdir()
    manifest.write_text(content)
    assert read_fields(manifest, "name", "text", "span") == [("u0", "ALL", None), ("u1", "PART", (0.5, 1))]
    (tmp_path / "audio").mkdir()
    (tmp_path / "a.wav").rename(tmp_path / "audio/a.wav")
    with pytest.raises(UserError, match=r"Set dataset\.data_root"):
        read_speech_files(manifest)
    corpus = SpeechFiles(path=str(manifest), data_root=str(tmp_path / "audio")).read_corpus(Folders(None, tmp_path))
    assert {item.path for item in corpus.utterances} == {tmp_path / "audio/a.wav"}


def test_id_and_offset_columns_of_a_plain_csv_are_ignored(tmp_path):
    write_audio(tmp_path / "a.wav")
    (tmp_path / "list.csv").write_text("id,path,speaker,text,start,offset\n1,a.wav,s,hi,09:00,UTC+1\n")
    assert read_fields(tmp_path, "name", "span") == [("a.wav", None)]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"speaker": None}, "has no speaker"), ({"offset": -1}, "offset='-1'"), ({"text": "other"}, "than line 1")],
)
def test_invalid_json_entry_is_reported(tmp_path, change, message):
    write_audio(tmp_path / "a.wav")
    record = {"audio_filepath": "a.wav", "speaker": "s", "text": "hi"}
    (tmp_path / "list.jsonl").write_text(f"{json.dumps(record)}\n{json.dumps(record | change)}\n")
    with pytest.raises(UserError, match=f"Line 2 of .*{message}"):
        read_speech_files(tmp_path)


def read_piped(directory, *commands):
    write_audio(directory / "a b.wav", 440, 6000, rate=16_000)
    for name, values in (("wav.scp", commands), ("text", ["hi"] * len(commands)), ("utt2spk", "st")):
        (directory / name).write_text("".join(f"u{index} {value}\n" for index, value in enumerate(values)))
    return read_speech_files(directory).utterances


@pytest.mark.parametrize(
    ("command", "frequencies"),
    [
        ("flac -c -d -s 'a b.wav' |", [440, 6000]),
        (r"flac -cds a\ b.wav|", [440, 6000]),
        ("$KALDI_ROOT/tools/sph2pipe_v2.5/sph2pipe -f wav -p -c 2 'a b.wav' |", [6000]),
        ("sph2pipe -f wav -p -c 1 'a b.wav' | sox -R -t wav - -t wav - rate 16000 dither |", [440]),
        ("sox 'a b.wav' -t wav -r 16k -b 16 -e signed -c 1 - remix 2 |", [6000]),
        ("sox -c 1 -t wavpcm -e signed-integer 'a b.wav' -r 8000 -t wavpcm - |", [440]),
        ("ffmpeg -v 8 -i 'a b.wav' -f wav -ar 16000 -ab 16 -ac 1 - 2>/dev/null |", [440, 6000]),
    ],
)
def test_piped_entry_is_reproduced(tmp_path, command, frequencies):
    (utterance,) = read_piped(tmp_path, command)
    spectrum = np.abs(np.fft.rfft(read_audio(utterance).numpy()))
    assert (np.flatnonzero(spectrum > spectrum.max() / 4) / 2).tolist() == frequencies


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sox -t wav 'a b.wav' -t wav - speed 0.9 |", "speed 0.9"),
        ("sox --vol 0.5 'a b.wav' -t wav - |", "--vol"),
        ("sox -r 8000 'a b.wav' -t wav - |", "overrides"),
        ("sox 'a b.wav' other.wav -t wav - |", "one input"),
        ("sph2pipe -t 0:1 'a b.wav' |", "-t"),
        ("ffmpeg -ss 1 -i 'a b.wav' -f wav - |", "-ss"),
        ("cat 'a b.wav' | wav-reverberate - - |", "wav-reverberate"),
        ("cat 'a b.wav'; touch ran |", "extra argument"),
    ],
)
def test_pipe_that_changes_the_audio_raises(tmp_path, command, message):
    with pytest.raises(UserError, match=f"command for u0 that fedbench cannot reproduce: [^:]*{message}"):
        read_piped(tmp_path, command)


def test_channels_have_separate_cache_entries(tmp_path):
    utterances = read_piped(tmp_path, "sph2pipe -c 1 'a b.wav' |", "sph2pipe -c 2 'a b.wav' |")
    left, right = load_speech(utterances, tmp_path / "cache").recordings
    assert left.features[0].argmax() < right.features[0].argmax()
