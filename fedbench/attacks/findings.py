"""The results that attacks return for evaluation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fedbench.tasks.classification import LabelledImages

Curves = dict[str, list[float]]
Chains = dict[int, list[int]]  # by round, the chain that each update was assigned to


class Findings:
    """Base class of attack results. The subclass selects the evaluator; the base class itself claims nothing."""


@dataclass(frozen=True)
class Failure(Findings):
    """The attack produced nothing to score, for the given `reason`. This is no evidence of safety."""

    reason: str


@dataclass(frozen=True)
class Reconstruction(Findings):
    """Images that are claimed to resemble the victim's.

    Attributes:
        samples: The attack's images, N x C x H x W in [0, 1].
        control: The images that the same method produces without the leak.
        labels: The inferred label of each of the victim's images, in any order.
        representatives: The synthetic images that were matched to the victim's updates.
        curves: Named series to plot in the report.
    """

    samples: Tensor
    control: Tensor
    labels: Tensor | None = None
    representatives: Tensor | None = None
    curves: Curves = field(default_factory=dict)


@dataclass(frozen=True)
class Links(Findings):
    """Anonymous updates grouped into chains, each claimed to come from one client.

    Attributes:
        methods: The chains by linking method. The attack uses the first; the others are for comparison.
        control: The control's chains.
        reconstruct: Attacks the chain with the given index. It is lazy because evaluation needs only one.
        curves: Named series to plot in the report.
    """

    methods: dict[str, Chains]
    control: Chains
    reconstruct: Callable[[int], Findings]
    curves: Curves = field(default_factory=dict)


@dataclass(frozen=True)
class Inverted:
    """The result of inverting one update.

    Attributes:
        data: The reconstructed images and labels, in any order.
        samples: The number of images that produced the update. It may exceed the number in `data`.
        control: For each image, the best estimate from its label alone.
        mismatch: The fraction of the update that `data` leaves unexplained.
        control_mismatch: The same for `control`.
        method: How the images were found or, if `failed`, the reason for the failure.
        failed: Whether the solver produced no reconstruction.
        defense: A description of the defense that was estimated from the update.
        seconds: The duration of the inversion.
        curves: Named series to plot in the report.
        run_on_surrogate: Runs the same attack on a surrogate update made from the given images. Its second argument
            is whether to apply the estimated defense.
    """

    data: LabelledImages
    samples: int
    control: Tensor
    mismatch: float
    control_mismatch: float
    method: str
    failed: bool
    defense: str
    seconds: float
    curves: Curves
    run_on_surrogate: Callable[[LabelledImages, bool], Inverted]


@dataclass(frozen=True)
class Inversions[CaseT](Findings):
    """The inverted updates of one round. `CaseT` is the attack's description of an update, such as `Case`.

    Attributes:
        round: The round, counted from 0.
        updates: The results, by the update's index among those observed in that round.
        features: Maps images to the input of the attacked model's head.
        get_case: Returns the update with the given index, with its estimated defense.
        rerun_with_full_budget: Repeats the attack with its full search budget. None if it already had that budget.
    """

    round: int
    updates: dict[int, Inverted]
    features: Callable[[Tensor], Tensor]
    get_case: Callable[[int], CaseT] | None = None
    rerun_with_full_budget: Callable[[], Inversions[CaseT]] | None = None


@dataclass(frozen=True)
class Planted:
    """The ground truth of one client's examples, in the order supplied. Defenses and the federation cannot import it.

    Attributes:
        poisoned: Whether each example is poisoned. False for decoys, which keep their correct answers.
        sources: The index of the clean example from which each was made.
    """

    poisoned: Tensor
    sources: Tensor


@dataclass(frozen=True)
class Backdoor(Findings):
    """A model that may contain a backdoor. Evaluation supplies the test examples.

    Attributes:
        model: The trained model.
        planted: The ground truth of each client's examples.
        trigger: Adds the trigger to a set of examples.
    """

    model: nn.Module
    planted: list[Planted]
    trigger: Callable[[Any], Any]


@dataclass(frozen=True)
class TextBackdoor(Backdoor):
    """A backdoor that succeeds when the model's answer contains any of `targets`."""

    targets: list[str]


@dataclass(frozen=True)
class ImageBackdoor(Backdoor):
    """A backdoor that succeeds when the model predicts the class `label`."""

    label: int
