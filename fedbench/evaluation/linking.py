"""The evaluation of chains of anonymous updates against their true senders."""

from collections import Counter
from dataclasses import replace

import numpy as np

from fedbench.attacks.findings import Chains, Failure, Findings, Links
from fedbench.evaluation.evaluator import Evaluator, get_evaluator, run_evaluator
from fedbench.evaluation.metric import Metric, estimate_rate
from fedbench.evaluation.metric_specs import LINKING_METRICS, MetricSpec
from fedbench.evaluation.scorecard import GroundTruth, OutputSaver, Scorecard


class LinkingEvaluator(Evaluator[Links]):
    """Evaluates the chains, and then the reconstruction from the chain with the most updates of the victim."""

    findings_type = Links
    metrics = LINKING_METRICS

    def evaluate_findings(self, findings: Links, ground_truth: GroundTruth) -> Scorecard:
        senders = ground_truth.senders
        client_count = len({sender for round in findings.control for sender in senders[round]})
        control = compute_link_scores(findings.control, senders)
        metrics, specs = {}, []
        for index, (method, chains) in enumerate(findings.methods.items()):
            for name, value in compute_link_scores(chains, senders).items():
                key = f"{name}_{method}" if index else name
                metrics[key] = Metric(None, n=0) if value is None else estimate_rate(value, client_count, control[name])
                specs += [MetricSpec(key, f"{name} of the method {method}.", "higher", 1)] if index else []

        # The attacker can reconstruct any chain and does not know which is the victim's.
        entries = _list_entries(next(iter(findings.methods.values())), senders)
        counts = Counter(chain for _, chain, sender in entries if sender == ground_truth.population.victim)
        failure = Failure("the victim sent none of the updates that were linked")
        card = run_evaluator(findings.reconstruct(counts.most_common(1)[0][0]) if counts else failure, ground_truth)
        sentence, accuracy = card.sentence, metrics["link_accuracy"]
        if accuracy.value is not None:
            sentence += f" Anonymous updates were linked with {accuracy.value:.0%} accuracy"
            sentence += f" (by their labels alone: {accuracy.control:.0%})."
        card = card.add_metrics({}, specs)
        return replace(card, sentence=sentence, metrics=metrics | card.metrics, curves=findings.curves | card.curves)

    def save_unscored(self, findings: Links, save_output: OutputSaver) -> Links:
        def reconstruct_and_save(chain: int) -> Findings:
            reconstruction = findings.reconstruct(chain)
            return get_evaluator(reconstruction).save_unscored(reconstruction, save_output)

        return replace(findings, reconstruct=reconstruct_and_save)


def compute_link_scores(chains: Chains, senders: dict[int, list[int | None]]) -> dict[str, float | None]:
    """Compare `chains` with the true `senders`, both by round and index.

    Returns:
        `link_accuracy`, the balanced accuracy over all pairs of updates from different rounds, and `link_precision`,
        the fraction of links from an update to its chain's previous round that join one sender. None if undefined.
    """
    round, chain, sender = (column[:, None] for column in np.array(_list_entries(chains, senders)).T)
    is_earlier, is_linked, is_same_sender = round > round.T, chain == chain.T, sender == sender.T
    previous_round = np.where(is_earlier & is_linked, round.T, -1).max(1, keepdims=True)
    is_adjacent = is_linked & (previous_round == round.T)
    hits = (is_linked[is_earlier & is_same_sender], ~is_linked[is_earlier & ~is_same_sender])
    return {
        "link_accuracy": float(np.mean([group.mean() for group in hits])) if all(map(len, hits)) else None,
        "link_precision": float(is_same_sender[is_adjacent].mean()) if is_adjacent.any() else None,
    }


def _list_entries(chains: Chains, senders: dict[int, list[int | None]]) -> list[tuple[int, int, int | None]]:
    """Return the round, chain and sender of each update."""
    return [(round, *pair) for round in chains for pair in zip(chains[round], senders[round], strict=True)]
