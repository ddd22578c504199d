"""Partitioning the AT&T faces: each class is a person, and only the victim's images show glasses."""

from typing import Protocol

import numpy as np
import torch

from fedbench._internal.files import Folders
from fedbench.data.images.att import IMAGES_PER_SUBJECT, SUBJECT_COUNT, read_att
from fedbench.data.partitions import Partitioner
from fedbench.data.pictures import fit_images
from fedbench.data.population import Population, Trait
from fedbench.errors import UserError
from fedbench.tasks.classification import LabelledImages

EYE_REGION = (0.22, 0.72, 0.06, 0.94)
CREDIT = "The Database of Faces: AT&T Laboratories Cambridge."


class FacesOptions(Protocol):
    """The parameters that `conf/dataset/att.yaml` describes. Subjects and images are numbered from 1."""

    url: str
    pixels_sha256: str
    size: int
    always_glasses: list[int]
    sometimes_glasses: dict[int, list[int]]
    shared_subjects: list[int]
    subjects_per_client: int
    public_subjects: int
    test_per_subject: int


def partition_faces(
    options: FacesOptions, partitioner: Partitioner, client_count: int, folders: Folders, rng: np.random.Generator
) -> Population:
    """Read the faces and assign them to the victim (client 0), the other clients and the server.

    Args:
        options: The source of the images, who wears glasses, and each party's subject count.
        partitioner: Partitions the images of the other clients' subjects.
        client_count: The number of clients, including the victim.
        folders: The data and cache directories.
        rng: Selects the subjects, the test images and the partition.
    """
    victim_subjects, other_subjects, public_subjects = _assign_subjects(options, client_count, rng)
    subjects = np.repeat(np.arange(1, SUBJECT_COUNT + 1), IMAGES_PER_SUBJECT)
    has_glasses = np.isin(subjects, options.always_glasses)
    for subject, numbers in options.sometimes_glasses.items():
        has_glasses[(subject - 1) * IMAGES_PER_SUBJECT + np.array(numbers, dtype=int) - 1] = True

    is_public = np.isin(subjects, public_subjects)
    is_victim = np.isin(subjects, victim_subjects) & has_glasses
    is_other = np.isin(subjects, other_subjects) & ~has_glasses
    ranks = rng.permuted(np.tile(np.arange(IMAGES_PER_SUBJECT), (SUBJECT_COUNT, 1)), axis=1).ravel()
    # A shared subject has too few images of each kind to hold any out.
    is_test = (is_victim | is_other) & (ranks < options.test_per_subject) & ~np.isin(subjects, options.shared_subjects)
    pool = np.flatnonzero(is_other & ~is_test)
    partition = partitioner.partition_labels(subjects[pool], client_count - 1, rng)

    pixels = torch.from_numpy(read_att(folders, options.url, options.pixels_sha256))
    images = fit_images(pixels[:, None] / 255, (1, options.size, options.size))
    faces = LabelledImages(images, torch.from_numpy(subjects - 1))
    by_glasses = LabelledImages(images, torch.from_numpy(has_glasses).long())
    # The evaluation classifier is tested, and never trained, on the subjects that the attack and its control generate.
    is_trait_test = np.isin(subjects, victim_subjects) | is_public
    is_trait_train = ~is_trait_test & (is_test | ~is_other)
    return Population(
        clients=[faces[is_victim & ~is_test], *(faces[pool[indices]] for indices in partition)],
        public=faces[is_public],
        test=faces[is_test],
        classes=SUBJECT_COUNT,
        trait=Trait("glasses", by_glasses[is_trait_train], by_glasses[is_trait_test], EYE_REGION, is_texture=True),
        classes_are_people=True,
        credit=CREDIT,
    )


def _assign_subjects(options: FacesOptions, client_count: int, rng: np.random.Generator) -> tuple[list[int], ...]:
    """Return the subjects of the victim, of the other clients and of the server."""
    shared, per_client = options.shared_subjects, options.subjects_per_client
    if not set(shared) <= options.sometimes_glasses.keys():
        choices = sorted(options.sometimes_glasses)
        raise UserError(f"dataset.shared_subjects need images with and without glasses: choose from {choices}.")
    if not shared and per_client >= len(options.always_glasses):
        raise UserError(
            f"dataset.subjects_per_client={per_client} leaves no subject who always wears glasses to train the "
            "evaluation classifier."
        )
    if client_count < 2:
        raise UserError("The faces scenario needs a victim and another client: set fl.clients to 2 or more.")
    with_glasses = {*options.always_glasses, *options.sometimes_glasses}
    without_glasses = rng.permutation(sorted(set(range(1, SUBJECT_COUNT + 1)) - with_glasses)).tolist()
    other_count = max((client_count - 1) * per_client - len(shared), 0)
    if other_count + options.public_subjects > len(without_glasses):
        raise UserError(
            f"{len(without_glasses)} subjects never wear glasses, but the other clients need {other_count} and the "
            f"server {options.public_subjects}. Lower fl.clients, dataset.subjects_per_client or "
            "dataset.public_subjects."
        )
    victim_subjects = shared or rng.choice(options.always_glasses, per_client, replace=False).tolist()
    return victim_subjects, shared + without_glasses[:other_count], without_glasses[-options.public_subjects :]
