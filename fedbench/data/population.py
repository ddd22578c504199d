"""A partitioned dataset. It is ground truth: an attack receives only what its threat model declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedbench.tasks.base import Examples, Task
from fedbench.tasks.classification import Classification, LabelledImages


@dataclass(frozen=True)
class Trait:
    """A visual property that only the victim's images have. The label 1 marks an image that shows it.

    Attributes:
        name: The trait's name in reports.
        train: The evaluation classifier's training set, which neither the clients nor the server hold.
        test: The real images on which the evaluation classifier is tested.
        region: The top, bottom, left and right of the area that shows the trait, as fractions of the image.
        is_texture: Whether the trait is local detail, invariant to translation within `region` and to mirroring.
    """

    name: str
    train: LabelledImages
    test: LabelledImages
    region: tuple[float, float, float, float] = (0, 1, 0, 1)
    is_texture: bool = False


@dataclass(frozen=True)
class ClientFile:
    """A client's file.

    Attributes:
        path: Its location.
        records: The 0-based record number of each of the client's examples.
        unchecked: Why a record gave no example, as a clause such as "it has no answer", by record number.
    """

    path: Path
    records: Sequence[int]
    unchecked: Mapping[int, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The client's name: that of the file without its suffixes, such as `.jsonl.gz`, or that of the directory."""
        if self.path.is_dir():
            return self.path.name
        return (self.path.with_suffix("") if self.path.suffix.lower() == ".gz" else self.path).stem


@dataclass(frozen=True)
class Population[E: Examples]:
    """The data of every party in a federation.

    Attributes:
        clients: The private training set of each client.
        public: The auxiliary data that the server and the attacker hold.
        test: The held-out examples that measure model quality.
        classes: The number of model outputs.
        victim: The index of the client that an attack targets.
        trait: The property that distinguishes the victim's images, if any.
        classes_are_people: Whether each class is one person, so that its images are not independent samples.
        credit: The attribution that reports print.
        task: The learning task on these examples.
        target_samples: What an attack is asked about, such as the speakers whose membership it infers.
        files: The source file of each client, if the user's files define the clients.
        member_ids: The IDs of the membership candidates that are in the training data.
    """

    clients: list[E]
    public: E
    test: E
    classes: int
    victim: int = 0
    trait: Trait | None = None
    classes_are_people: bool = False
    credit: str = ""
    task: Task = field(default_factory=Classification)
    target_samples: object = None
    files: list[ClientFile] = field(default_factory=list)
    member_ids: frozenset[str] = frozenset()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one model input."""
        return self.public.shape

    def map_examples(self, transform: Callable[[E], E]) -> Population[E]:
        """Return a copy with `transform` applied to every party's examples, and to `target_samples` of their type."""
        public, targets = transform(self.public), self.target_samples
        return replace(
            self,
            public=public,
            target_samples=transform(targets) if isinstance(targets, type(public)) else targets,
            clients=list(map(transform, self.clients)),
            test=transform(self.test),
        )
