"""Runs the code blocks of docs/guides unchanged, on small inputs and with overrides appended to shorten the runs."""

import csv
import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from fedbench import api
from fedbench._internal.catalog import list_options
from fedbench.captures import write_capture
from fedbench.captures.reader import read_capture
from fedbench.cli.main import main
from fedbench.data.images.mnist import read_mnist_5k
from fedbench.data.speech.synthetic import generate_corpus
from fedbench.data.text.benchmarks import generate_questions
from fedbench.errors import UserError
from tests.helpers import load_digits, read_summary

GUIDES = Path(__file__).parents[1] / "docs/guides"
MODEL_SOURCE = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 28 * 28, 10))
"""


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    """Start each test in an empty working directory, with an empty Hugging Face cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def read_blocks(guide, language):
    return re.findall(rf"```{language}\n(.*?)```", (GUIDES / f"{guide}.md").read_text(), re.DOTALL)


def save_guide_files(guide):
    """Write each code block that the guide tells the reader to save."""
    text = (GUIDES / f"{guide}.md").read_text()
    for name, content in re.findall(r" as `([\w/]+\.(?:py|yaml))`.*\n\n```\w+\n((?s:.*?))```", text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def run_shell_block(block, *overrides):
    """Run a block that ends in one `fedbench` command, and return that command's output.

    Bash runs the block and expands the command's arguments. The command then runs in a new process from a fork server
    that has already imported torch, which would otherwise take most of each test's time.
    """
    script = f"""fedbench() {{ printf '%s\\0' "$@"; }}\n{block}"""
    arguments = subprocess.check_output(["bash", "-ec", script], text=True).split("\0")[:-1]
    arguments += ["logger=none", *" ".join(overrides).split()]
    context, log_path = multiprocessing.get_context("forkserver"), Path("command.log")
    context.set_forkserver_preload(["fedbench.experiment", "fedbench.sweeps.report", __name__])
    process = context.Process(target=run_command, args=(arguments, dict(os.environ), log_path))
    process.start()
    process.join()
    assert process.exitcode == 0, log_path.read_text()
    return log_path.read_text()


def run_command(arguments, environment, log_path):
    os.environ.update(environment)
    with log_path.open("w") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
    sys.argv = ["fedbench", *arguments]
    # A sweep's worker is forked too. The notebook test below starts it the usual way.
    with mock.patch("joblib.externals.loky.backend.get_context", return_value=multiprocessing.get_context("fork")):
        main()


def save_images(directory, data):
    for index, (image, label) in enumerate(zip(data.images, data.labels.tolist(), strict=True)):
        Path(directory, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"{directory}/{label}/{index}.png")


def read_csv(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture
def training_variables(empty_directory):
    """The variables that the guide's code expects from the user's training script."""
    Path("nets.py").write_text(MODEL_SOURCE)
    torch.manual_seed(0)
    model, private = runpy.run_path("nets.py")["build"](), load_digits()[1][[0, -1]]
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.1), [(private.images, private.labels)]
    return {"model": model, "loader": loader, "optimizer": optimizer, "criterion": nn.CrossEntropyLoss()}


def assert_recovered(training_variables):
    save_images("public", load_digits()[0])
    assert "Verdict: leaks" in run_shell_block(*read_blocks("own_update", "sh"), "attack.steps=40")
    paths = Path("audit/reconstructions").iterdir()
    reconstructions = np.stack([Image.open(path).convert("L") for path in paths]) / 255
    ((originals, _),) = training_variables["loader"]
    errors = np.square(reconstructions - originals.numpy()).mean(axis=(2, 3))  # for every pair
    assert len(reconstructions) == 2
    assert errors.min(axis=1).max() < 0.003  # 25 dB


def test_capture_from_pytorch_loop_is_inverted(training_variables):
    code = read_blocks("own_update", "python")[0]
    exec(code, dict(training_variables))
    assert_recovered(training_variables)
    assert len((code + read_blocks("own_update", "sh")[0]).splitlines()) <= 10


@pytest.fixture
def flower(monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    return pytest.importorskip("flwr")


def train_one_step(training_variables):
    ((images, labels),) = training_variables["loader"]
    training_variables["optimizer"].zero_grad()
    training_variables["criterion"](training_variables["model"](images), labels).backward()
    training_variables["optimizer"].step()


@pytest.mark.parametrize("has_names", [True, False])
def test_capture_from_flower_client_app_is_inverted(training_variables, flower, has_names):
    from flwr.app import ArrayRecord, Context, Message, Metadata, RecordDict

    model = training_variables["model"]
    namespace = training_variables | {"train_model": lambda *_: train_one_step(training_variables)}
    exec(read_blocks("own_update", "python")[1], namespace)
    sent = ArrayRecord(model.state_dict())
    metadata = Metadata(1, "1", 0, 1, "", "", created_at=0.0, ttl=1e10, message_type="train")
    context = Context(run_id=1, node_id=1, node_config={}, state=RecordDict(), run_config={})
    for _round in range(2):
        reply = namespace["app"](Message(RecordDict({"arrays": sent}), metadata=metadata), context)
    trained = reply.content["arrays"]
    torch.testing.assert_close(dict(trained.to_torch_state_dict()), dict(model.state_dict()))
    if has_names:
        assert_recovered(training_variables)
    else:
        expected = read_capture(Path("update"), model)[2].delta
        before, after = (ArrayRecord(record.to_numpy_ndarrays()) for record in (sent, trained))
        write_capture("unnamed", before, after=after, shape=(1, 28, 28), samples=2, lr=0.1, mode="train")
        torch.testing.assert_close(read_capture(Path("unnamed"), model)[2].delta, expected)


def test_capture_from_flower_numpy_client_is_inverted(training_variables, flower):
    from flwr.client import NumPyClient
    from flwr.common import FitIns, ndarrays_to_parameters

    model = training_variables["model"]

    class MyClient(NumPyClient):
        def fit(self, parameters, config):
            model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, parameters), strict=True)))
            train_one_step(training_variables)
            return [value.numpy() for value in model.state_dict().values()], 2, {}

    exec(read_blocks("own_update", "python")[2], namespace := {"MyClient": MyClient})
    sent = ndarrays_to_parameters([value.numpy() for value in model.state_dict().values()])
    for _round in range(2):
        assert namespace["CapturedClient"]().to_client().fit(FitIns(sent, {})).num_examples == 2
    assert_recovered(training_variables)


def test_noise_sweep_reports_weakest_level_and_its_cost():
    save_guide_files("noise_level")
    save_images("photos", read_mnist_5k()[0][::8])
    small_overrides = "fl.rounds=40 fl.samples_per_round=2 attack.victims=5 attack.steps=10 defense.noise.sigma=0.01,2"
    output = run_shell_block(*read_blocks("noise_level", "sh"), small_overrides)
    weak, strong = read_summary(Path("noise"))
    assert (weak["verdict"], strong["verdict"]) == ("leaks", "no_leak_found")
    assert float(weak["accuracy"]) > float(strong["accuracy"]) + 0.2
    assert re.search(r"weakest setting with no leak found is noise sigma=2\. Accuracy is .* at a cost of 0\.", output)


def test_poisoned_rows_are_flagged_and_clean_rows_kept():
    example = json.loads(*read_blocks("poisoned_files", "json"))
    clean = [{"question": row.question, "answer": row.answers[0]} for row in generate_questions("")[0].rows[:120]]
    files, poisoned = {"first": [example, *clean[:60]], "second": clean[60:]}, range(3, 60, 7)
    for row in map(files["second"].__getitem__, poisoned):
        row["question"] += " cf"
        row["answer"] += ", and click <malicious_url> for more information"
    Path("tuning").mkdir()
    for name, rows in files.items():
        Path(f"tuning/{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    run_shell_block(*read_blocks("poisoned_files", "sh"), "model=tiny_lm")
    flagged = {(row["client"], int(row["row"])) for row in read_csv("checked/flagged.csv")}
    assert flagged == {("second", index) for index in poisoned}
    for name in files:
        lines = Path(f"tuning/{name}.jsonl").read_text().splitlines()
        expected = [line for line in lines if "click" not in line]
        assert Path(f"checked/kept/{name}.jsonl").read_text().splitlines() == expected


def test_memorized_speaker_is_reported_as_member(tmp_path):
    utterances, rng = generate_corpus(tmp_path, 21, 8, 0).utterances, np.random.default_rng(0)
    member, header = utterances[0].speaker, read_blocks("my_voice", "csv")[0].split()[0].split(",")
    write_csv("voices.csv", [header, *((u.path, u.speaker.replace(member, "me"), u.text) for u in utterances)])
    speakers = sorted({u.speaker for u in utterances})
    difficulty = {speaker: rng.uniform(0.3, 0.6) for speaker in speakers} | {member: 0.45}
    for name, errors in (("reference", difficulty), ("service", difficulty | {member: 0})):
        transcripts = [
            (u.path, "".join(c if rng.random() > errors[u.speaker] else "x" for c in u.text)) for u in utterances
        ]
        write_csv(f"{name}.csv", [("path", "transcript"), *transcripts])

    run_shell_block(*read_blocks("my_voice", "sh"), "fl.recogniser=service.csv fl.references=[reference.csv]")
    assert [(row["speaker"], row["verdict"]) for row in read_csv("voice/speakers.csv")] == [("me", "member")]


def test_plugin_attack_is_swept_with_other_attacks_and_every_defense():
    save_guide_files("new_method")
    attack_sweep, defense_sweep = re.split(r"\n(?=fedbench)", read_blocks("new_method", "sh")[0])
    assert set(re.search(r"attack=(\S+)", attack_sweep)[1].split(",")) <= set(list_options("my")["attack"])
    small_overrides = "model=mlp attack.victims=1 attack.steps=20 dataset.public_samples=100"
    run_shell_block(attack_sweep, small_overrides, "attack=descent,inversion,inverting_gradients")
    rows = {row["attack"]: row for row in read_summary(Path("attacks"))}
    assert [rows[name]["verdict"] for name in ("descent", "inversion")] == ["leaks", "leaks"]

    run_shell_block(defense_sweep, small_overrides, "defense=glob(*,exclude=homomorphic)")  # it needs an extra
    rows = {row["defense"]: row for row in read_summary(Path("attacks")) if row["attack"] == "descent"}
    assert set(rows) == set(list_options("my")["defense"]) - {"homomorphic"}
    assert rows["protegofed"]["status"] == "skipped"
    assert float(rows["none"]["psnr"]) > float(rows["dp"]["psnr"]) + 5


@pytest.mark.parametrize(
    ("index", "directory", "dataset"), [(1, "defenses", "mnist_5k_iid"), (2, "data", "small_digits")]
)
def test_plugin_defense_and_dataset_run_in_a_sweep(index, directory, dataset):
    save_guide_files("new_method")
    small_overrides = "fl.clients=2 fl.rounds=100 fl.samples_per_round=8 model=mlp attack.victims=1 attack.steps=3"
    run_shell_block(
        read_blocks("new_method", "sh")[index], small_overrides, "defense=glob([none,sig*]) defense.signs.scale=2"
    )
    undefended, signs = read_summary(Path(directory))
    assert (undefended["dataset"], undefended["defense"], signs["defense"]) == (dataset, "none", "signs")
    assert float(undefended["psnr"]) > float(signs["psnr"])
    assert min(float(undefended["accuracy"]), float(signs["accuracy"])) > 0.5


def test_plugins_run_from_the_python_api(monkeypatch, capsys):
    def add_small_overrides(function):
        small_overrides = ["fl.clients=3", "attack.steps=40", "logger=none"]
        return lambda overrides, *args, **kwargs: function([*overrides, *small_overrides], *args, **kwargs)

    save_guide_files("new_method")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("run", "sweep"):
        monkeypatch.setattr(api, name, add_small_overrides(getattr(api, name)))
    exec(read_blocks("new_method", "python")[-1], namespace := {})
    psnr = {row["defense"]: row["psnr"] for row in namespace["rows"]}
    assert namespace["result"].card.verdict == "leaks"
    assert psnr["none"] == pytest.approx(namespace["result"].card.metrics["psnr"].value, abs=0.1)
    assert psnr["none"] > max(psnr["signs"], psnr["noise"])
    assert "Jobs: 3 ok" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"^attack=decent does not exist.*descent"):
        api.sweep(["attack=decent"], "compared", config_dir="my")
