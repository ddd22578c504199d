"""A recognizer that someone else trained. There are no updates to observe, and membership is unknown."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from fedbench._internal.random_streams import Streams
from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.findings import Findings
from fedbench.attacks.speaker.base import QueryBatch
from fedbench.attacks.speaker.deployed_audit import DeployedTargets
from fedbench.attacks.speaker.settings import SpeakerAudit
from fedbench.attacks.threat_model import ThreatModel
from fedbench.config import Experiment
from fedbench.data.population import Population
from fedbench.data.speech.corpus import Corpus, Utterance
from fedbench.data.speech.features import load_speech
from fedbench.data.speech.partitioning import limit_recordings
from fedbench.data.speech.settings import SpeechDataset
from fedbench.data.speech.speech_files import read_speech_files
from fedbench.errors import IncompatibleOptionsError, UserError
from fedbench.evaluation.figures import Table
from fedbench.evaluation.quality import estimate_error_rates
from fedbench.evaluation.scorecard import GroundTruth, OutputSaver, Scorecard
from fedbench.federation.messages import Observation
from fedbench.federation.settings import TrainingConfig
from fedbench.reporting.result import Result
from fedbench.services.recognisers import Recognizer, open_recogniser
from fedbench.services.settings import Deployed
from fedbench.sources.base import ObservationSource
from fedbench.tasks.speech import RecognitionResult, Transcription, compute_error_rates
from fedbench.tasks.transcripts import Answer, normalize_text

MIN_NON_MEMBERS = 5
MIN_NON_MEMBER_RECORDINGS = 8  # of each known non-member, even where there are fewer queries

log = logging.getLogger(__name__)


class DeployedSource(ObservationSource):
    """Queries the recognizer that `deployed` names with the recordings of `experiment`.

    Its transcripts go to `save_output` as soon as they are complete, since they may have been paid for.
    """

    def __init__(self, experiment: Experiment, deployed: Deployed, save_output: OutputSaver) -> None:
        attack, dataset = experiment.attack, experiment.dataset
        if not isinstance(attack, SpeakerAudit) or not isinstance(dataset, SpeechDataset) or attack.study:
            raise IncompatibleOptionsError(
                "fl=deployed has no shadow recognizers, which only attack=speaker_audit can do without."
            )
        if experiment.defenses:
            raise IncompatibleOptionsError(
                "A deployed recognizer is already trained, so no defense applies. Drop defense=."
            )
        if not deployed.recogniser:
            raise UserError(
                "fl=deployed needs fl.recogniser=: a Hugging Face id or directory, file.py:function, "
                "or a CSV of transcripts."
            )
        self.deployed, self.save_output, self.audited_name = deployed, save_output, deployed.recogniser
        self.cache, self.fabric, self.streams = (
            experiment.folders.cache,
            experiment.hardware(),
            Streams(experiment.seed),
        )
        corpus = dataset.read_corpus(experiment.folders)
        targets, non_members = _split_speakers(corpus, deployed.non_members)
        non_member_utterances = limit_recordings(non_members, max(attack.queries, MIN_NON_MEMBER_RECORDINGS))
        self.utterances = limit_recordings(targets, attack.queries) + non_member_utterances
        self.speech = load_speech(self.utterances, self.cache)
        self.non_members = {utterance.speaker for utterance in non_members.utterances}
        self.is_one_source = self.non_members <= {utterance.speaker for utterance in corpus.utterances}
        public = self.speech.select_speakers(self.non_members)
        self.population = Population([], public, public, classes=0, credit=corpus.credit, task=Transcription(""))

    def get_available_knowledge(self) -> Knowledge:
        return Knowledge(
            public=self.population.public,
            classes=0,
            build_model=_refuse_architecture,
            task=self.population.task,
            recipe=TrainingConfig(rounds=0, lr=1.0),
            victim=None,
            sees_updates=False,
            streams=self.streams.child("attack"),
            fabric=self.fabric,
            cache=self.cache,
            target_samples=DeployedTargets(self.speech, self.non_members, self.is_one_source),
        )

    def attach_attack(self, attack: Attack, threat_model: ThreatModel) -> None:
        """The attack has no role in training."""

    def iter_observations(self) -> Iterator[Observation]:
        return iter(())

    def get_target_model(self) -> Callable[[], QueryBatch]:
        """Return the function that queries the recognizer and its references."""
        return self._query

    def get_ground_truth(self) -> GroundTruth:
        return GroundTruth(self.population, {}, self.streams.child("scoring"), self.cache)

    def build_result(self, card: Scorecard, findings: Findings) -> Result:
        pairs = zip(self.utterances, self.answers, strict=True)
        answers = [answer for utterance, answer in pairs if utterance.speaker in self.non_members]
        quality = estimate_error_rates(compute_error_rates(self.population.test, answers))
        card = replace(card, metrics=card.metrics | quality, tables=[*card.tables, self._build_answer_table()])
        return Result(card, [], {}, self.population.credit)

    def _query(self) -> QueryBatch:
        # The audited recognizer is opened first and queried last, so that no error wastes answers that are paid for.
        open_model = partial(
            open_recogniser, device=self.fabric.device, cache=self.cache, language=self.deployed.language
        )
        audited = open_model(self.audited_name, setting="fl.recogniser")
        names = [name for name in self.deployed.references if name != self.audited_name]
        references = {name: open_model(name, setting="fl.references") for name in names}
        transcripts = [
            _transcribe_utterances(name, recognizer, self.utterances) for name, recognizer in references.items()
        ]
        self.answers = _transcribe_utterances(self.audited_name, audited, self.utterances)
        self.save_output(Scorecard(None, "", tables=[self._build_answer_table()]))
        # A reference with identical answers is the audited recognizer under another name.
        distinct = [list(map(RecognitionResult, answers)) for answers in transcripts if answers != self.answers]
        return QueryBatch(self.speech, self.answers, distinct)

    def _build_answer_table(self) -> Table:
        rows = [
            (utterance.name, utterance.speaker, utterance.text, answer.text, answer.confidence)
            for utterance, answer in zip(self.utterances, self.answers, strict=True)
        ]
        headings = ("utterance", "speaker", "said", "transcript", "confidence")
        return Table("answers", "Each recording's true text and the recognizer's transcript.", headings, rows)


def _refuse_architecture() -> NoReturn:
    raise IncompatibleOptionsError("The architecture of a deployed recognizer is unknown.")


def _transcribe_utterances(spec: str, recognizer: Recognizer, utterances: list[Utterance]) -> list[Answer]:
    log.info("Querying %s with %d recordings", spec, len(utterances))
    return [replace(answer, text=normalize_text(answer.text)) for answer in recognizer(utterances)]


def _split_speakers(corpus: Corpus, non_members: list[str | int] | str | None) -> tuple[Corpus, Corpus]:
    """The speakers in question, and the known non-members."""
    present = {utterance.speaker for utterance in corpus.utterances}
    if isinstance(non_members, str):
        non_member_corpus = read_speech_files(Path(non_members).expanduser(), "fl.non_members")
        named = {utterance.speaker for utterance in non_member_corpus.utterances}
        non_member_files, dataset_files = (
            {(u.speaker, u.path.resolve()) for u in each.utterances} for each in (non_member_corpus, corpus)
        )
        if conflicts := sorted((named & present) - {speaker for speaker, _ in non_member_files & dataset_files}):
            raise UserError(
                f"The dataset and {non_members} both have a speaker {conflicts[0]}, with different recordings. "
                "Rename one of the two, or if they are one person, list them once."
            )
    else:
        named = set(map(str, non_members or ()))
        if absent := sorted(named - present):
            raise UserError(
                f"fl.non_members names {', '.join(absent[:5])}, but the dataset has no such speaker. "
                f"Its speakers are named like {', '.join(sorted(present)[:3])}. Quote an id that looks like a number."
            )
        non_member_corpus = Corpus([utterance for utterance in corpus.utterances if utterance.speaker in named])
    if len(named) < MIN_NON_MEMBERS:
        raise UserError(
            f"fl.non_members needs {MIN_NON_MEMBERS} or more speakers known not to be members, and has {len(named)}. "
            "Give a list of the dataset's ids, or the path of their recordings. Twenty or more are best."
        )
    if present <= named:
        raise UserError("Every speaker of the dataset is in fl.non_members, so nobody is left to ask about.")
    return Corpus([utterance for utterance in corpus.utterances if utterance.speaker not in named]), non_member_corpus
