"""Audit the target that a speaker audit saved with model.save=true as `fl=deployed`, and count the verdicts.

The known non-members are the speakers that no model of the run was trained on. The tested speakers are its candidates,
whose true membership is used only to count the verdicts.
"""

import argparse
import csv
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from markdown_table import format_markdown_table
from omegaconf import DictConfig, OmegaConf

from fedbench import run
from fedbench.attacks.speaker.recognizers import split_public_speakers
from fedbench.attacks.speaker.settings import Audit
from fedbench.config import build_experiment
from fedbench.evaluation.membership_metrics import estimate_auc
from fedbench.federation.settings import TrainingConfig
from fedbench.sources.simulation import SimulationSource

VERDICTS = ("member", "no_evidence", "inconclusive")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("--recordings", choices=("trained", "unseen"), default="trained")
    parser.add_argument("--references", choices=("shadows", "default"), default="shadows")
    options = parser.parse_args()

    run_directory = options.run_directory.absolute()
    output_directory = run_directory / f"deployed-{options.recordings}-{options.references}"
    output_directory.mkdir(exist_ok=True)
    members = write_manifests(run_directory, output_directory, is_withheld=options.recordings == "unseen")
    overrides = [
        *("attack=speaker_audit", "fl=deployed", "dataset=speech_files", "logger=none", "fl.language=en"),
        f"dataset.path={output_directory / 'tested.csv'}",
        f"fl.non_members={output_directory / 'known.csv'}",
        f"fl.recogniser={run_directory / 'models/target'}",
    ]
    if options.references == "shadows":
        overrides.append(f"fl.references=[{','.join(map(str, sorted(run_directory.glob('models/shadow-*'))))}]")
    run(overrides, output_directory / "audit")
    with (output_directory / "audit/speakers.csv").open(encoding="utf-8") as file:
        speakers = list(csv.DictReader(file))
    counts = Counter((row["speaker"] in members, row["verdict"]) for row in speakers)
    rows = [
        [name, *(str(counts[is_member, verdict]) for verdict in VERDICTS)]
        for name, is_member in (("Members", True), ("Non-members", False))
    ]
    print(format_markdown_table(["Speakers", *VERDICTS], rows))
    scores = np.array([-float(row["p_value"]) for row in speakers])
    auc = estimate_auc(scores, np.array([row["speaker"] in members for row in speakers]))
    print(f"AUC of p_value: {auc.value:.2f} ({auc.low:.2f} to {auc.high:.2f})")


def write_manifests(run_directory: Path, output_directory: Path, *, is_withheld: bool) -> frozenset[str]:
    """Repeat the run's split, write `tested.csv` and `known.csv`, and return the members' IDs."""
    experiment = build_experiment(DictConfig(OmegaConf.load(run_directory / "config.yaml")))
    if not (isinstance(experiment.fl, TrainingConfig) and isinstance(experiment.attack, Audit)):
        sys.exit(f"{run_directory} is not a speaker audit of a simulated recognizer.")
    source = SimulationSource(experiment, experiment.fl)
    knowledge = source.get_available_knowledge()
    known = knowledge.public.select_speakers(split_public_speakers(knowledge, experiment.attack.shadows).non_members)
    for name, speech in (("tested.csv", knowledge.target_samples), ("known.csv", known)):
        rows = [
            (recording.read_waveform.utterance.path, recording.speaker, recording.text)
            for recording in speech.recordings
            if recording.withheld == is_withheld
        ]
        with (output_directory / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("path", "speaker", "text"), *rows])
    return source.population.member_ids


if __name__ == "__main__":
    main()
