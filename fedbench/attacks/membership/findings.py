"""The findings of a membership inference attack, for any task."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedbench.attacks.findings import Curves, Findings


@dataclass(frozen=True)
class MembershipScores:
    """One method's output, with one element per candidate.

    Attributes:
        scores: Higher means member. A positive score predicts membership.
        p_values: Uncorrected, under the null hypothesis of non-membership. None if the method has no test.
    """

    scores: np.ndarray
    p_values: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class Membership(Findings):
    """Membership scores of candidates, which may be records or people.

    Attributes:
        candidate_ids: The candidates, in score order. Evaluation looks them up in `Population.member_ids`.
        attack: The attack's scores.
        control: The scores of the same method without the model's outputs.
        curves: The attack model's training curves.
        shadow_histories: Each shadow model's metrics per round.
        run_on_surrogate: Repeats the attack on an undefended shadow model, and returns the scores and that model's
            membership mask. None if the target is undefended.
    """

    candidate_ids: list[str]
    attack: MembershipScores
    control: MembershipScores
    curves: Curves = field(default_factory=dict)
    shadow_histories: list[list[dict[str, float]]] = field(default_factory=list)
    run_on_surrogate: Callable[[], tuple[MembershipScores, np.ndarray]] | None = None
