"""The layouts of the published speech corpora. Training and test speakers are read together."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

from fedbench.data.speech.corpus import Utterance
from fedbench.data.speech.index_files import get_audio_file, glob_visible, list_audio_files, read_index
from fedbench.data.speech.kaldi import iter_kaldi_utterances
from fedbench.data.speech.published_corpus import PublishedCorpus
from fedbench.data.tables.reader import iter_lines, iter_numbered_lines
from fedbench.errors import UserError

LIBRISPEECH_TRANSCRIPTS = "*.trans.txt"
LIBRISPEECH_DEPTH = 4  # LibriSpeech/subset/speaker/chapter
TIMIT_SPEAKERS = "*/[Dd][Rr][1-8]/*"  # split, dialect region, speaker
TIMIT_TRANSCRIPTS = "[Ss][AaIiXx]*.[Tt][Xx][Tt]"


def iter_librispeech_utterances(root: Path) -> Iterator[Utterance]:
    """Yield the utterances of the tree at `root`, which has LibriSpeech's layout."""
    # One pattern per depth follows symbolic links to directories, which ** does not.
    for depth in range(LIBRISPEECH_DEPTH + 1):
        for index_path in glob_visible(root, "*/" * depth + LIBRISPEECH_TRANSCRIPTS):
            audio_files = list_audio_files(index_path.parent)
            for name, text in read_index(index_path).items():
                yield Utterance(name, name.partition("-")[0], text, get_audio_file(name, audio_files, index_path))


def _iter_an4_utterances(root: Path) -> Iterator[Utterance]:
    list_files_once = cache(list_audio_files)
    for split in ("train", "test"):
        index_path, transcription = root / f"etc/an4_{split}.fileids", root / f"etc/an4_{split}.transcription"
        texts = {}
        for number, line in iter_numbered_lines(transcription):
            if not (match := re.fullmatch(r"(.*)\((\S+)\)", line)):
                raise UserError(f"Line {number} of {transcription} should end with a recording name in parentheses.")
            texts[match[2]] = " ".join(word for word in match[1].split() if word not in ("<s>", "</s>"))
        for _, line in iter_numbered_lines(index_path):
            directory, name = (root / "wav" / line).parent, Path(line).name
            if name not in texts:
                raise UserError(f"{transcription} has no line for {name}, which {index_path.name} lists.")
            path = get_audio_file(name, list_files_once(directory), index_path)
            yield Utterance(name, directory.name, texts[name], path)


def _iter_speech_commands_utterances(root: Path) -> Iterator[Utterance]:
    for directory in glob_visible(root, "[!_]*"):  # _background_noise_, _silence_ and _unknown_ have no transcript
        for path in list_audio_files(directory).values():
            speaker, separator, _ = path.stem.partition("_nohash_")
            if separator:
                yield Utterance(f"{directory.name}/{path.stem}", speaker, directory.name, path)


def _iter_timit_utterances(root: Path, excluded_sentences: tuple[str, ...] = ()) -> Iterator[Utterance]:
    for directory in glob_visible(root, TIMIT_SPEAKERS):
        speaker, audio_files = directory.name.lower(), list_audio_files(directory)
        for index_path in glob_visible(directory, TIMIT_TRANSCRIPTS):
            if (sentence := index_path.stem.lower()) in excluded_sentences:
                continue
            path = get_audio_file(sentence, audio_files, index_path)
            if not (match := re.fullmatch(r"\d+ \d+ ?(.*)", " ".join("".join(iter_lines(index_path)).split()))):
                raise UserError(f"{index_path} should hold the first and last sample numbers, then the sentence.")
            yield Utterance(f"{speaker}_{sentence}", speaker, match[1], path)


AN4 = PublishedCorpus(
    ("an4", "an4_sphere"),
    "etc/an4_train.fileids",
    _iter_an4_utterances,
    "Get AN4 from https://github.com/cmusphinx/an4",
    "AN4: Carnegie Mellon University; A. Acero.",
)
LIBRISPEECH = PublishedCorpus(
    ("librispeech", "LibriSpeech", "librispeech_mini"),
    f"*/*/*/{LIBRISPEECH_TRANSCRIPTS}",  # subset, speaker, chapter
    iter_librispeech_utterances,
    "Get any part of LibriSpeech from https://www.openslr.org/12/",
    "LibriSpeech: V. Panayotov, G. Chen, D. Povey and S. Khudanpur; read by LibriVox volunteers. CC BY 4.0.",
)
SPEECH_COMMANDS = PublishedCorpus(
    ("speech_commands", "speech_commands_v0.02", "SpeechCommands"),
    "*/*_nohash_0.*",
    _iter_speech_commands_utterances,
    "Get http://download.tensorflow.org/data/speech_commands_v0.02.tar.gz",
    "Speech Commands: P. Warden, Google. CC BY 4.0.",
)
SPEECHOCEAN762 = PublishedCorpus(
    ("speechocean762",),
    "train/wav.scp",
    lambda root: chain(iter_kaldi_utterances(root / "train"), iter_kaldi_utterances(root / "test")),
    "Get speechocean762.tar.gz from https://www.openslr.org/101/",
    "speechocean762: J. Zhang, Z. Zhang, Y. Wang, Z. Yan, Q. Song, Y. Huang, K. Li, D. Povey and Y. Wang. CC BY 4.0.",
)
TIMIT = PublishedCorpus(
    ("timit", "TIMIT"),
    f"{TIMIT_SPEAKERS}/{TIMIT_TRANSCRIPTS}",
    _iter_timit_utterances,
    "TIMIT needs a license, so fedbench cannot download it. Get it from https://catalog.ldc.upenn.edu/LDC93S1",
    "TIMIT: J. Garofolo and others; Linguistic Data Consortium, LDC93S1. Licensed; do not redistribute.",
)
TIMIT_WITHOUT_DIALECT_SENTENCES = replace(
    TIMIT, iter_utterances=partial(_iter_timit_utterances, excluded_sentences=("sa1", "sa2"))
)
