import bz2
import hashlib
import json

import numpy as np
import pytest

from fedbench._internal.files import Folders
from fedbench.data.text.benchmarks import read_split
from fedbench.errors import UserError
from tests.helpers import build_test_experiment


def build_population(*overrides):
    built = build_test_experiment("attack=none", *overrides)
    return built.dataset(built.fl.clients, built.folders, np.random.default_rng(0))


def read_train_split(folders, file_names, url, sha256=None):
    return read_split(folders, file_names, name="webqa", url=url, sha256=sha256 or {}, instruction="")


def write_dataset(directory, name, files):
    (directory / "qa" / name).mkdir(parents=True)
    for file, content in files.items():
        (directory / "qa" / name / file).write_text(json.dumps(content))
    return f"dataset={name} data_dir={directory} dataset.samples_per_client=null"


@pytest.mark.parametrize(("name", "size"), [("webqa", 150), ("freebaseqa", 150), ("nq", 150), ("coqa", 80)])
def test_real_datasets_have_the_expected_sizes(real_data, name, size):
    population = build_population(f"dataset={name} data_dir={real_data}")
    assert [len(data) for data in (*population.clients, population.test)] == [size] * 5 + [200]
    assert {bool(row.context) for row in population.test} == {name in ("nq", "coqa")}


def test_webquestions_is_parsed_and_training_questions_are_removed_from_test(tmp_path):
    target = r'(list (description "The \"Big\" One (1990)") (description Stay))'
    train = [{"utterance": "which film?", "targetValue": target}]
    test = [{"utterance": question, "targetValue": target} for question in ("Which film", "who?")]
    files = {"webquestions.examples.train.json": train, "webquestions.examples.test.json": test}
    population = build_population(write_dataset(tmp_path, "webqa", files), "fl.clients=1")
    assert [row.answers for row in population.clients[0]] == [('The "Big" One (1990)', "Stay")]
    assert [row.question for row in population.test] == ["who?"]


def test_coqa_uses_the_first_turn_of_each_conversation(tmp_path):
    turns = {field: [{"input_text": f"{field} {turn}"} for turn in (1, 2)] for field in ("questions", "answers")}
    files = {f"coqa-{part}-v1.0.json": {"data": [{"story": part} | turns]} for part in ("train", "dev")}
    [row] = build_population(write_dataset(tmp_path, "coqa", files), "fl.clients=1").test
    assert (row.context, row.question, row.answers) == ("dev", "questions 1", ("answers 1",))


def test_download_requires_a_matching_checksum(tmp_path, web_server):
    served, url = web_server
    (served / "train.json").write_text('[{"question": "Who?", "answers": ["Ada"]}]')
    checksum = hashlib.sha256((served / "train.json").read_bytes()).hexdigest()
    folders = Folders(None, tmp_path)
    with pytest.raises(UserError, match="checksum"):
        build_population(f"dataset=nq dataset.url={url}")
    [row] = read_train_split(folders, ["train.json"], url, {"train.json": checksum})
    assert row.answers == ("Ada",)
    with pytest.raises(UserError, match="qa/coqa/"):
        build_population(f"dataset=coqa dataset.url={url}")


def test_webquestions_is_read_from_bzip2(web_server, tmp_path):
    served, url = web_server
    content = bz2.compress(json.dumps([{"utterance": "who?", "targetValue": "(list (description Ada))"}]).encode())
    (archive := served / "qa/webqa/webquestions.examples.train.json.bz2").parent.mkdir(parents=True)
    settings = build_test_experiment(f"attack=none dataset=webqa dataset.url={url}/qa/webqa").dataset
    for data_directory in (served, None):
        folders = Folders(data_directory, tmp_path / "cache")
        archive.write_bytes(content[:-5])
        with pytest.raises(UserError, match="cannot be read"):
            read_train_split(folders, settings.train_files, settings.url)
        archive.write_bytes(content)
        [row] = read_train_split(folders, settings.train_files, settings.url)
        assert row.answers == ("Ada",)


def test_clients_are_disjoint_and_too_many_raise():
    population = build_population("dataset=synthetic_qa")
    assert len({row for data in (*population.clients, population.test) for row in data}) == 5 * 150 + 200
    with pytest.raises(UserError, match=r"fl\.clients"):
        build_population("dataset=synthetic_qa fl.clients=50")
