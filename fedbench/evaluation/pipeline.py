"""The evaluation of a run's attack. Importing this module registers all built-in evaluators."""

from dataclasses import replace

from fedbench.attacks.findings import Findings
from fedbench.attacks.scope import UNDECLARED
from fedbench.evaluation import answers, backdoor, inversion, linking, reconstruction, speakers  # noqa: F401
from fedbench.evaluation.evaluator import run_evaluator
from fedbench.evaluation.scorecard import GroundTruth, Scorecard
from fedbench.evaluation.verdict import describe_limitation


def evaluate_attack(findings: Findings, ground_truth: GroundTruth) -> Scorecard:
    """Evaluate `findings`. Whichever evaluator gives `no_leak_found`, it stands only if `ground_truth.scope` allows."""
    card, scope = run_evaluator(findings, ground_truth), ground_truth.scope
    if card.verdict == "no_leak_found" and (limitation := (scope or UNDECLARED).limitation):
        sentence = f"{describe_limitation(limitation)} Its evaluator reported: {card.sentence}"
        card = replace(card, verdict="inconclusive", sentence=sentence)
    return replace(card, scope=scope) if card.verdict else card
