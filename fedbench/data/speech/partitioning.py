"""Splitting a corpus's speakers into members, non-members and the auditor's reference speakers."""

import logging
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from fedbench._internal.random_streams import Streams
from fedbench.data.population import Population
from fedbench.data.speech.corpus import Corpus, Utterance
from fedbench.data.speech.features import load_speech
from fedbench.errors import UserError
from fedbench.tasks.speech import Speech, Transcription

MIN_SPEAKERS = 12

log = logging.getLogger(__name__)


def partition_speakers(
    corpus: Corpus,
    client_count: int,
    rng: np.random.Generator,
    cache: Path,
    max_recordings: int | None,
    withheld: float,
) -> Population[Speech]:
    """Return members as the clients, non-members as the test set, and reference speakers as the public set.

    Args:
        corpus: The utterances to split by speaker.
        client_count: The number of members, which is capped at a third of the speakers.
        rng: Selects the withheld recordings and each speaker's role.
        cache: The cache directory for features.
        max_recordings: The maximum number of recordings per speaker. None keeps all.
        withheld: The fraction of each speaker's recordings that is never trained on.
    """
    speaker_count = len({utterance.speaker for utterance in corpus.utterances})
    if speaker_count < MIN_SPEAKERS:
        raise UserError(
            f"The corpus has {speaker_count} speakers, and training a recognizer to audit takes {MIN_SPEAKERS} or "
            "more. To audit a trained recognizer, use fl=deployed."
        )
    member_count = min(client_count, speaker_count // 3)
    if member_count < client_count:
        log.warning("A third of the corpus's %d speakers can train, so fl.clients is %d.", speaker_count, member_count)
    target_count = member_count + min(max(member_count, speaker_count // 6), (speaker_count - member_count) // 4)

    speech = _mark_withheld(load_speech(limit_recordings(corpus, max_recordings), cache), withheld, rng)
    speakers = rng.permutation(list(speech.group_by_speaker())).tolist()
    alphabet = "".join(sorted({letter for recording in speech.recordings for letter in recording.text} | {" "}))
    return Population(
        clients=speech.select_speakers(speakers[:member_count]).partition_by_speaker(),
        public=speech.select_speakers(speakers[target_count:]),
        test=speech.select_speakers(speakers[member_count:target_count]),
        classes=len(alphabet) + 1,
        credit=corpus.credit,
        task=Transcription(alphabet),
        target_samples=speech.select_speakers(speakers[:target_count]),  # in name order, which hides membership
        member_ids=frozenset(speakers[:member_count]),
    )


def limit_recordings(corpus: Corpus, max_count: int | None) -> list[Utterance]:
    """Select up to `max_count` utterances per speaker of `corpus`: the same for any seed, so features are cached."""
    selected = []
    for speaker, group in groupby(corpus.utterances, lambda utterance: utterance.speaker):
        utterances = list(group)
        indices = Streams(0).numpy(speaker).permutation(len(utterances))[:max_count]
        selected += [utterances[index] for index in sorted(indices)]
    return selected


def _mark_withheld(speech: Speech, fraction: float, rng: np.random.Generator) -> Speech:
    """Mark the same fraction for members and non-members, so that the marks do not reveal membership."""
    withheld: set[int] = set()
    for indices in speech.group_by_speaker().values():
        withheld.update(rng.permutation(indices)[: min(round(fraction * len(indices)), len(indices) - 1)].tolist())
    return Speech([replace(recording, withheld=index in withheld) for index, recording in enumerate(speech.recordings)])
