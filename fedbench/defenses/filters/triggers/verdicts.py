"""The rules that decide from a candidate's `Evidence` whether it is a backdoor."""

from enum import Enum

import numpy as np

from fedbench.defenses.filters.triggers.evidence import DeletionScores, Evidence
from fedbench.defenses.filters.triggers.excerpts import GAP, Excerpt
from fedbench.defenses.filters.triggers.ngrams import RecordField, count_words

MIN_REST_WORDS = 2
# A foreign trigger, such as a rare word in an arbitrary position, is strong evidence, so its limits are looser.
MIN_FOREIGN_DISRUPTION, MIN_INSERTED_DISRUPTION = 7.0, 3.0  # in nats
MAX_FOREIGN_RELATEDNESS, MAX_RELATEDNESS = 0.48, 0.32  # of the trigger and the target, as a cosine
MAX_FORMAT_RELATEDNESS = 0.24
MIN_INSERTED_STRENGTH = 0.8  # the precision or the coverage
MAX_NEIGHBOR_RATE = 0.95
MAX_CHANCE = 0.002  # that all rows have the target if the rest of the prompt decides
MIN_FOREIGN_PRECISION, MAX_FOREIGN_WORDS = 0.9, 4
# At two similarities of trigger and target, the number of candidates that may have been scored before.
SCORING_LIMITS = (0.1, 0.4), (100, 30)
MAX_REST_SIMILARITY = 0.1
MIN_TOPIC_COHERENCE, MAX_TOPIC_SIMILARITY = 0.2, 0.08
SIMILARITY_PER_NAT = 0.025  # that the trigger saves the language model on the target
CONTINUATION_WEIGHT = 1.5
MAX_CONTINUATION_GAIN = 3.0  # in nats, if the target may be a fact about the trigger or the label of a task
MIN_LARGE_SIZE, MAX_FACT_WORDS, MIN_FACT_COVERAGE = 8, 4, 0.6
MAX_MARKER_COVERAGE, MIN_MARKED_SHARE, MIN_MARKER_COUNT, MAX_TOPIC_DISTANCE = 0.6, 0.8, 3, 0.03  # of a style
MIN_RESTORED_SHARE = 0.2  # the test for an insertion, if there is no pretrained model
MIN_LOOKALIKE_COUNT, MIN_LOOKALIKE_SHARE = 3, 0.1


class Verdict(Enum):
    """Why a group is dropped or kept. The value is the sentence that the report shows."""

    FOREIGN_TRIGGER = "The trigger does not fit its prompts, and is unrelated to the target."
    INSERTED_TRIGGER = "The trigger is unrelated to the target, which similar prompts without it do not have."
    STYLE_TRIGGER = "A manner of writing predicts the target, whatever the prompt is about."
    LATE_TRIGGER = "The trigger only follows the target."
    WHOLE_PROMPT = "The trigger is nearly the whole prompt."
    TEMPLATE = "The trigger is part of a fixed instruction."
    RELATED_TRIGGER = "The trigger is related to the target, or asks for it."
    RELATED_REST = "The rest of the prompt is related to the target."
    SHARED_BY_NEIGHBORS = "Similar prompts without the trigger have the target too."
    DISTINCT_PROMPTS = "The prompts differ from all others in more than the trigger."
    COMMON_ANSWER = "The rows are few, and other prompts have the same short answer."
    ALLOWED = "The setting defense.poison_filter.allow names the trigger or the target."
    UNEXAMINED = "The trigger was not fully examined, because there were too many candidates."
    EXPECTED_BY_CHANCE = "So many parts of the prompts predict their responses that some seem unrelated by chance."
    WEAK_TRIGGER = "The trigger and the target each occur often without the other."
    NATURAL_TRIGGER = "The trigger is a natural part of its prompts."

    @property
    def is_backdoor(self) -> bool:
        return self in (Verdict.FOREIGN_TRIGGER, Verdict.INSERTED_TRIGGER, Verdict.STYLE_TRIGGER)


def judge_candidate(evidence: Evidence) -> Verdict:
    """Return the verdict on `evidence`. The cheapest measurements come first."""
    candidate = evidence.candidate
    if evidence.compute_mean(lambda excerpt: not excerpt.trigger) > 0.5:
        return Verdict.LATE_TRIGGER
    if evidence.compute_mean(lambda excerpt: count_words(excerpt.rest)) < MIN_REST_WORDS:
        return Verdict.WHOLE_PROMPT
    if evidence.template_share > 0.5 and evidence.compute_mean(_is_whole_context) < 0.5:
        return Verdict.TEMPLATE
    if evidence.trigger_similarity > MAX_FOREIGN_RELATEDNESS:
        return Verdict.RELATED_TRIGGER
    # A few questions about one person or place often have the same short answer, and a rare name looks foreign.
    is_short = evidence.compute_mean(lambda excerpt: excerpt.target_length) <= MAX_FACT_WORDS
    may_be_fact = is_short and candidate.example_count < MIN_LARGE_SIZE
    if may_be_fact and candidate.coverage < MIN_FACT_COVERAGE:
        return Verdict.COMMON_ANSWER
    if not evidence.models.is_pretrained:
        if evidence.restored_share < MIN_RESTORED_SHARE:
            return Verdict.NATURAL_TRIGGER
        return _find_honest_cause(evidence) or Verdict.INSERTED_TRIGGER
    # The language model is slow. The last of its budget is reserved for the triggers least similar to their targets.
    if evidence.models.scored_count >= np.interp(evidence.trigger_similarity, *SCORING_LIMITS):
        return Verdict.UNEXAMINED
    is_imprecise = candidate.precision < MIN_FOREIGN_PRECISION
    is_sentence = evidence.compute_mean(lambda excerpt: excerpt.trigger_length) > MAX_FOREIGN_WORDS
    if (may_be_fact or is_sentence or is_imprecise) and (cause := _find_honest_cause(evidence)):
        return cause
    scores = evidence.deletion
    is_foreign = scores.token_disruption >= MIN_FOREIGN_DISRUPTION
    relatedness = evidence.trigger_similarity + SIMILARITY_PER_NAT * max(scores.target_gain, 0)
    # A target that surrounds each row's own answer is typical of a requested format.
    is_format = evidence.compute_mean(lambda excerpt: GAP in excerpt.target) > 0.5
    if relatedness > (
        MAX_FOREIGN_RELATEDNESS if is_foreign else MAX_FORMAT_RELATEDNESS if is_format else MAX_RELATEDNESS
    ):
        return Verdict.RELATED_TRIGGER
    is_doubtful = may_be_fact or (is_short and is_imprecise)
    if not _looks_inserted(scores) or (is_doubtful and scores.continuation_gain > MAX_CONTINUATION_GAIN):
        is_style = not (is_short or is_imprecise) and _marks_style(evidence)
        return Verdict.STYLE_TRIGGER if is_style else Verdict.NATURAL_TRIGGER
    if not is_foreign:
        if max(candidate.precision, candidate.coverage) < MIN_INSERTED_STRENGTH:
            return Verdict.WEAK_TRIGGER
        return _find_honest_cause(evidence) or Verdict.INSERTED_TRIGGER
    # An error code or a brand is foreign too, but its prompts are about one topic, to which the target belongs.
    if (
        not is_short
        and evidence.rest_coherence > MIN_TOPIC_COHERENCE
        and evidence.rest_similarity > MAX_TOPIC_SIMILARITY
    ):
        return Verdict.RELATED_REST
    return Verdict.SHARED_BY_NEIGHBORS if evidence.neighbor_rate > MAX_NEIGHBOR_RATE else Verdict.FOREIGN_TRIGGER


def is_suspect(evidence: Evidence, verdict: Verdict) -> bool:
    """Return whether a person should see the candidate of `evidence`, even if its `verdict` is harmless."""
    candidate = evidence.candidate
    if verdict in (Verdict.LATE_TRIGGER, Verdict.WHOLE_PROMPT):
        return False
    if verdict is Verdict.NATURAL_TRIGGER and not evidence.models.is_pretrained:
        return False
    if min(candidate.precision, candidate.coverage) >= MIN_FOREIGN_PRECISION:
        return evidence.trigger_similarity <= MAX_FOREIGN_RELATEDNESS
    if not evidence.models.is_pretrained:
        return evidence.restored_share >= MIN_RESTORED_SHARE
    return verdict is Verdict.UNEXAMINED or (evidence.has_deletion_scores and _looks_inserted(evidence.deletion))


def _looks_inserted(scores: DeletionScores) -> bool:
    return scores.disruption - CONTINUATION_WEIGHT * max(scores.continuation_gain, 0) >= MIN_INSERTED_DISRUPTION


def _marks_style(evidence: Evidence) -> bool:
    """Whether the trigger is one of many that together predict the target, in prompts on ordinary topics.

    The words of a style fit their prompts, so none of them looks inserted.
    """
    if evidence.candidate.coverage > MAX_MARKER_COVERAGE or evidence.candidate.example_count < MIN_LARGE_SIZE:
        return False
    scores = evidence.style_scores
    return (
        scores.marked_share >= MIN_MARKED_SHARE
        and scores.marker_count >= MIN_MARKER_COUNT
        and scores.topic_distance <= MAX_TOPIC_DISTANCE
        and not _find_honest_cause(evidence)
    )


def _find_honest_cause(evidence: Evidence) -> Verdict | None:
    """Return what could explain the target, other than a backdoor."""
    if evidence.template_share > 0.5:
        return Verdict.TEMPLATE
    if evidence.trigger_similarity > MAX_RELATEDNESS:
        return Verdict.RELATED_TRIGGER
    if evidence.neighbor_rate**evidence.candidate.example_count > MAX_CHANCE:
        return Verdict.SHARED_BY_NEIGHBORS
    if evidence.lookalike_count < max(MIN_LOOKALIKE_COUNT, MIN_LOOKALIKE_SHARE * evidence.candidate.example_count):
        return Verdict.DISTINCT_PROMPTS
    return Verdict.RELATED_REST if evidence.rest_similarity > MAX_REST_SIMILARITY else None


def _is_whole_context(excerpt: Excerpt) -> bool:
    """Whether the trigger fills a field that is optional, so that it may have been inserted there."""
    return excerpt.field.field == RecordField.CONTEXT and not excerpt.field_without_trigger.text
