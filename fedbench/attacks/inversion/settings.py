"""Schemas of the gradient inversion attacks. The YAML files explain each setting."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedbench.attacks.threat_model import PASSIVE_SERVER, ThreatModel
from fedbench.models.priors.settings import PriorSettings
from fedbench.settings import OnImages, Settings

if TYPE_CHECKING:
    from fedbench.attacks.base import Attack, Knowledge
    from fedbench.attacks.inversion.case import Solver

FULL_BUDGET_STEPS = 100  # a search with fewer steps can fail on updates that leak


class Inverting(OnImages):
    """Base schema of a gradient inversion attack. A subclass implements `solver`.

    Attributes:
        round: The round whose updates are inverted, counted from 1.
        victims: The maximum number of updates to invert, or None for all.
        max_images: The maximum number of images to reconstruct from one update.
    """

    threat_model: ClassVar[ThreatModel] = PASSIVE_SERVER
    is_strongest: ClassVar[bool] = False  # whether its failure can give `no_leak_found`; subclasses do not inherit it

    round: PositiveInt
    victims: PositiveInt | None
    max_images: PositiveInt

    def __call__(self, knowledge: Knowledge) -> Attack:
        from fedbench.attacks.inversion.attack import InversionAttack

        return InversionAttack(knowledge, self)

    def solver(self, knowledge: Knowledge) -> Solver:
        """Return a function from a `Case` to a `Recovery`, given the attacker's `knowledge`."""
        raise NotImplementedError

    def get_full_budget(self) -> Self:
        """Return the settings with which a failure must be repeated before it excludes a leak."""
        return self


class Inversion(Inverting):
    """`attack=inversion`: analytic inversion, then a search of `steps` steps per image."""

    is_strongest = True

    steps: PositiveInt

    def get_full_budget(self) -> Self:
        return self.model_copy(update={"steps": max(self.steps, FULL_BUDGET_STEPS)})

    def solver(self, knowledge: Knowledge) -> Solver:
        from fedbench.attacks.inversion.portfolio import Portfolio

        return Portfolio(knowledge, self.steps)


class PixelSearch(Inverting):
    """The published attacks that optimize pixels. conf/attack/dlg.yaml describes each setting."""

    distance: Literal["squared", "cosine", "layer_cosine"]
    labels: Literal["inferred", "searched"]
    optimizer: Literal["adam", "lbfgs"]
    steps: PositiveInt
    restarts: PositiveInt
    lr: PositiveFloat
    signed: bool
    tv: NonNegativeFloat
    norm: NonNegativeFloat

    def solver(self, knowledge: Knowledge) -> Solver:
        from fedbench.attacks.inversion.pixel_search import PixelSolver
        from fedbench.gradients.optimizers import minimize_with_step_decay, minimize_with_unbounded_lbfgs

        adam = partial(minimize_with_step_decay, steps=self.steps, lr=self.lr, signed=self.signed, bound=1.0)
        return PixelSolver(
            minimize=adam if self.optimizer == "adam" else partial(minimize_with_unbounded_lbfgs, steps=self.steps),
            optimizer_name=self.optimizer,
            distance=self.distance,
            optimizes_labels=self.labels == "searched",
            restarts=self.restarts,
            tv_weight=self.tv,
            norm_weight=self.norm,
        )


class Cma(Settings):
    """`attack.cma`: CMA-ES, whose covariance is diagonal above 512 latents."""

    generations: PositiveInt
    population: Annotated[int, Field(ge=6)]
    sigma: PositiveFloat


class Bayes(Settings):
    """`attack.bayes`: Bayesian optimization in one trust region."""

    evaluations: PositiveInt
    initial: Annotated[int, Field(ge=2)]
    batch: Annotated[int, Field(ge=1, le=1000)]
    box: PositiveFloat


class Adam(Settings):
    """`attack.adam`: Adam on the latents."""

    steps: PositiveInt
    lr: PositiveFloat


class Lbfgs(Settings):
    """`attack.lbfgs`: L-BFGS on the latents."""

    steps: PositiveInt


class Refinement(Settings):
    """`attack.refinement`: Adam on the latents that the optimizer found. With 0 `steps`, there is none."""

    steps: NonNegativeInt = 0
    lr: PositiveFloat = 0.3


class Ggl(Inverting):
    """`attack=ggl`: a search of a generator's latent space. conf/attack/ggl.yaml describes each setting."""

    prior: PriorSettings
    optimizer: Literal["cma", "bayes", "adam", "lbfgs"]
    restarts: PositiveInt
    penalty: NonNegativeFloat
    layers: PositiveInt | None = None
    relative: bool = False
    refinement: Refinement = Refinement()
    cma: Cma
    bayes: Bayes
    adam: Adam
    lbfgs: Lbfgs

    def solver(self, knowledge: Knowledge) -> Solver:
        from fedbench.attacks.inversion.ggl import LatentSolver
        from fedbench.attacks.inversion.latent_refinement import LatentRefinement
        from fedbench.models.priors.base import PriorContext

        prior = self.prior(PriorContext(knowledge.public, knowledge.classes, knowledge.cache, knowledge.fabric))
        options = dict(getattr(self, self.optimizer))
        return LatentSolver(
            prior,
            self.optimizer,
            options,
            self.restarts,
            self.penalty,
            self.layers,
            self.relative,
            LatentRefinement(**dict(self.refinement)),
        )
