"""Examining the candidates in order of priority."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedbench.defenses.filters.triggers.candidates import Candidate, find_candidates
from fedbench.defenses.filters.triggers.corpus import Corpus
from fedbench.defenses.filters.triggers.evidence import Evidence, SharedModels
from fedbench.defenses.filters.triggers.verdicts import Verdict, is_suspect, judge_candidate

log = logging.getLogger(__name__)

MAX_EXAMINED_COUNT = 800
MIN_PREDICTOR_PRECISION = 0.8
MIN_EXPLAINED_SHARE = 0.8
ORDINARY_WORD_VERDICTS = Verdict.INSERTED_TRIGGER, Verdict.STYLE_TRIGGER
MAX_INSERTED_TARGETS, MAX_RELATED_COUNT = 10, 100
MIN_PART_SHARE = 0.9  # of a backdoor's rows. An n-gram that they have is a part of its trigger


@dataclass(frozen=True)
class CandidateFinding:
    """The `verdict` on a `candidate`.

    Attributes:
        trigger: The trigger's text.
        targets: The columns of the target's wordings. Those of a backdoor include all that its trigger predicts.
        rows: The indices of the rows with the trigger and any of `targets`.
        is_suspect: Whether a person should see it, even if the verdict is harmless.
    """

    candidate: Candidate
    verdict: Verdict
    trigger: str
    targets: np.ndarray
    rows: np.ndarray
    is_suspect: bool


@dataclass
class SearchResult:
    """The `findings` in order of examination, and the `unexamined_count` of candidates beyond the limits."""

    findings: list[CandidateFinding] = field(default_factory=list)
    unexamined_count: int = 0


def search_backdoors(models: SharedModels, allowed_texts: Sequence[str] = ()) -> SearchResult:
    """Judge each candidate in the corpus of `models`, unless earlier ones account for its rows.

    A candidate whose trigger or target contains one of `allowed_texts`, in any letter case, is no backdoor.
    """
    corpus, result = models.corpus, SearchResult()
    candidates = _order_by_priority(find_candidates(corpus))
    log.info("Examining %d possible triggers in %d distinct rows", len(candidates), corpus.row_count)
    predictors_by_target: dict[int, list[np.ndarray]] = {}
    for candidate in candidates:
        for target in candidate.targets if candidate.precision >= MIN_PREDICTOR_PRECISION else ():
            predictors_by_target.setdefault(target, []).append(candidate.triggers)
    is_dropped = np.zeros(len(corpus.rows), bool)
    backdoor_rows: list[np.ndarray] = []
    explained_rows: dict[int, list[np.ndarray]] = {}  # by target
    for index, candidate in enumerate(candidates):
        if len(result.findings) >= MAX_EXAMINED_COUNT:
            result.unexamined_count += len(candidates) - index
            break
        members = corpus.triggers.find_rows(candidate.triggers[:1]) & corpus.targets.find_rows(candidate.targets)
        if _is_redundant(corpus, members, is_dropped, backdoor_rows, explained_rows.get(candidate.targets[0], [])):
            continue
        predictors = [columns for target in candidate.targets for columns in predictors_by_target.get(target, ())]
        evidence = Evidence(models, candidate, np.concatenate([candidate.extended_triggers, *predictors]), is_dropped)
        verdict = judge_candidate(evidence)
        if verdict.is_backdoor and evidence.compute_mean(lambda excerpt: excerpt.contains_any(allowed_texts)) > 0.5:
            verdict = Verdict.ALLOWED
        targets = np.union1d(candidate.targets, candidate.other_targets) if verdict.is_backdoor else candidate.targets
        rows = np.flatnonzero(evidence.has_trigger & corpus.targets.find_rows(targets))
        result.unexamined_count += verdict is Verdict.UNEXAMINED
        if verdict.is_backdoor:
            is_dropped[rows] = True
            backdoor_rows.append(rows)
        result.findings.append(
            CandidateFinding(candidate, verdict, evidence.trigger_text, targets, rows, is_suspect(evidence, verdict))
        )
        if (
            not verdict.is_backdoor
            and verdict is not Verdict.UNEXAMINED
            and candidate.precision >= MIN_PREDICTOR_PRECISION
        ):
            for target in candidate.targets:
                explained_rows.setdefault(target, []).append(rows)
    result.findings = _discount_chance_findings(result.findings)
    return result


def _discount_chance_findings(findings: Sequence[CandidateFinding]) -> list[CandidateFinding]:
    """Leave triggers of ordinary words to a person if there are many, among far more that are related to their targets.

    The encoder misses a few percent of true relations. Where prompts are assembled from recurring requests, those
    misses outnumber the backdoors. A foreign trigger has other evidence against it.
    """
    inserted = [finding for finding in findings if finding.verdict in ORDINARY_WORD_VERDICTS]
    target_count = len({finding.candidate.targets[0] for finding in inserted})
    related_count = sum(finding.verdict is Verdict.RELATED_TRIGGER for finding in findings)
    if target_count <= MAX_INSERTED_TARGETS or related_count <= MAX_RELATED_COUNT:
        return list(findings)
    return [
        replace(finding, verdict=Verdict.EXPECTED_BY_CHANCE, is_suspect=True)
        if finding.verdict in ORDINARY_WORD_VERDICTS
        else finding
        for finding in findings
    ]


def _order_by_priority(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Put short triggers and targets with much evidence first, since long ones are mostly variants of one example.

    Candidates with the same target stay in order of evidence, so that the strongest can account for the others.
    """
    priorities: dict[int, float] = defaultdict(float)
    for candidate in candidates:
        target = candidate.targets[0]
        priorities[target] = max(
            priorities[target],
            candidate.evidence / math.sqrt(len(candidate.extended_triggers) * len(candidate.targets)),
        )
    return sorted(candidates, key=lambda candidate: -priorities[candidate.targets[0]])


def _is_redundant(
    corpus: Corpus,
    members: np.ndarray,
    is_dropped: np.ndarray,
    backdoor_rows: Sequence[np.ndarray],
    explained_rows: Sequence[np.ndarray],
) -> bool:
    """Return whether a candidate's `members` add nothing to the rows of the backdoors and of the harmless triggers."""
    size, dropped_count = corpus.count_rows(members), corpus.count_rows(members & is_dropped)
    if (
        dropped_count == size
        or corpus.count_rows(members & corpus.build_mask(*explained_rows)) >= MIN_EXPLAINED_SHARE * size
    ):
        return True
    masks = map(corpus.build_mask, backdoor_rows if dropped_count >= MIN_EXPLAINED_SHARE * size else ())
    return any(corpus.count_rows(mask & members) >= MIN_PART_SHARE * corpus.count_rows(mask) for mask in masks)
