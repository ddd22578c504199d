import pytest

from fedbench.data.speech.corpus import Utterance
from fedbench.errors import UserError
from fedbench.tasks.transcripts import Answer


@pytest.fixture
def open_table(tmp_path, open_spec):
    def open_content(content):
        (tmp_path / "answers.CSV").write_text(content)
        return open_spec(tmp_path / "answers.CSV")

    return open_content


@pytest.fixture
def yes(tmp_path):
    return Utterance("yes/007", "ann", "yes", tmp_path / "corpus/yes/007.ogg")


@pytest.fixture
def no(tmp_path):
    return Utterance("no/007", "ann", "no", tmp_path / "corpus/no/007.ogg")


@pytest.mark.parametrize(
    "recording",
    [
        "yes/007",
        "{directory}/corpus/yes/007.ogg",
        "./corpus/no/../yes/007.ogg",
        "corpus\\yes\\007.ogg",
        "007.ogg",
        "007.WAV",
        "007",
        "s3://bucket/upload/yes/007.wav",
        "C:\\Users\\me\\yes\\007.ogg",
    ],
)
def test_recording_is_matched_by_name_or_path(open_table, tmp_path, yes, no, recording):
    recognizer = open_table(f"File Name,Text\nno/007.ogg,know\n{recording.format(directory=tmp_path)},guess\n")
    assert recognizer([yes, no]) == [Answer("guess"), Answer("know")]


@pytest.mark.parametrize(("cell", "confidence"), [("0.25", 0.25), ("0,25", 0.25), ("25%", 0.25), ("0", 0), ("", None)])
def test_confidence_and_empty_transcript_are_parsed(open_table, yes, cell, confidence):
    recognizer = open_table(f"path;text;transcript;confidence\n007;the true text;;{cell}\n")
    assert recognizer([yes]) == [Answer("", confidence)]


@pytest.mark.parametrize("cell", ["93", "-0.1", "nan", "high"])
def test_invalid_confidence_is_reported(open_table, cell):
    with pytest.raises(UserError, match=rf"Row 2 .* gives a\.wav the confidence '{cell}'"):
        open_table(f"path,transcript,confidence\na.wav,hi,{cell}\n")


def test_same_file_name_in_another_directory_does_not_match(open_table, yes, no):
    with pytest.raises(UserError, match=r"no row for 1 of the 2 .* yes/007"):
        open_table("path,transcript\n/elsewhere/no/007.ogg,know\n")([yes, no])


def test_ambiguous_file_name_raises_across_calls(open_table, yes, no):
    recognizer = open_table("path,transcript\n007.ogg,guess\n")
    assert recognizer([yes]) == recognizer([yes]) == [Answer("guess")]
    with pytest.raises(UserError, match=r"could be .*yes/007\.ogg or .*no/007\.ogg"):
        recognizer([no])


def test_duplicate_rows_must_agree(open_table, yes):
    assert open_table("id,transcript\n007,a\n007,a\n")([yes]) == [Answer("a")]
    with pytest.raises(UserError, match=r"Row 3 .* gives 007 another answer than row 2"):
        open_table("id,transcript\n007,a\n007,b\n")
    with pytest.raises(UserError, match="another answer than row 2"):
        open_table("path,transcript\nyes/007.wav,a\n./yes/007.wav,b\n")([yes])


def test_segments_are_matched_by_name_and_not_by_shared_file(open_table, tmp_path):
    first, second = (Utterance(f"u{start}", "ann", "", tmp_path / "talk.wav", (start, start + 1)) for start in (0, 1))
    recognizer = open_table("path,utterance,transcript\ntalk.wav,u0,a\ntalk.wav,u1,b\n")
    assert recognizer([second, first]) == [Answer("b"), Answer("a")]
    with pytest.raises(UserError, match=r"no row .* u0"):
        open_table("path,transcript\ntalk.wav,a b\n")([first])
