import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from fedbench.data.images.mnist import read_mnist_5k
from fedbench.errors import UserError
from tests.helpers import build_test_experiment


def build_population(*overrides, seed=0):
    built = build_test_experiment(*overrides)
    return built.dataset(built.fl.clients, built.folders, np.random.default_rng(seed))


def get_unique_images(*parts):
    return {image.numpy().tobytes() for part in parts for image in part.images}


def assert_disjoint(*parts):
    assert len(get_unique_images(*parts)) == sum(map(len, parts))


@pytest.fixture(scope="module")
def faces_overrides(made_up_faces):
    return "data_dir={} dataset.pixels_sha256='{}'".format(*made_up_faces)


def test_only_victim_digits_are_rotated_and_sets_are_disjoint():
    population = build_population()
    assert [len(client) for client in population.clients] == [100] * 10
    assert_disjoint(*population.clients, population.public, population.test, population.trait.train)
    upright = get_unique_images(*read_mnist_5k())
    assert get_unique_images(*population.clients[1:], population.public) <= upright
    assert not get_unique_images(population.clients[0]) & upright


@hypothesis.settings(derandomize=True, deadline=None, max_examples=3)
@hypothesis.given(seed=st.integers(0, 2**32 - 1))
def test_only_victim_images_show_glasses(faces_overrides, seed):
    population, settings = (
        build_population("dataset=att", faces_overrides, seed=seed),
        build_test_experiment("dataset=att").dataset,
    )
    subjects = [set((part.labels + 1).tolist()) for part in (*population.clients, population.public)]
    assert subjects[0] <= set(settings.always_glasses)
    assert not set.union(*subjects[1:]) & {*settings.always_glasses, *settings.sometimes_glasses}
    assert [len(group) for group in subjects] == [2] * 10 + [5]
    assert len(set.union(*subjects)) == 25
    assert_disjoint(*population.clients, population.public, population.test)
    assert_disjoint(*population.clients, population.public, population.trait.train)
    assert_disjoint(population.trait.train, population.trait.test)


def test_shared_subjects_are_split_by_glasses(faces_overrides):
    population = build_population("dataset=att_same_people", faces_overrides)
    victim, *others = population.clients
    assert (victim.labels + 1).tolist() == [4] * 5 + [7] * 3 + [19] * 5
    other_images = victim.join(others)
    assert [(other_images.labels + 1 == subject).sum() for subject in (4, 7, 19)] == [5, 7, 5]
    assert_disjoint(victim, other_images, population.trait.train)


def test_infeasible_size_error_names_the_setting(faces_overrides):
    with pytest.raises(UserError, match="samples_per_client"):
        build_population("fl.clients=100")
    with pytest.raises(UserError, match=r"fl\.clients"):
        build_population("dataset=att fl.clients=20", faces_overrides)
