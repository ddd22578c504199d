"""Gradient inversion against breaching: an untrained ResNet-18 and CelebA's faces at 32 px, with no defense."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench.federations import prepare_inversion
from bench.peers import install_peer
from bench.runner import Implementation, time_in_subprocesses
from bench.table import Row, require_valid
from fedbench.federation.messages import get_trainable_parameters

VICTIMS = 2
SCENARIO = ["dataset=celeba", f"fl.clients={VICTIMS}", "seed=801"]
TIMED_STEPS, FULL_STEPS = 20, 1500
TV = 0.02  # which gives sharper faces than breaching's default of 0.2
PSNR_MARGIN = 0.1  # dB
GRADIENT_TOLERANCE = 1e-3


def compare_steps(device: str) -> Iterator[Row]:
    work = _build_workload(device, TIMED_STEPS)[0] | {"whole": False}
    search = ["attack=inverting_gradients", f"attack.steps={TIMED_STEPS}"]
    candidate = [
        Implementation("bench.with_inversion", {"attack": [*search, f"attack.restarts={count}"]}) for count in (1, 8)
    ]
    baseline, *measurements = time_in_subprocesses(work, [_install_breaching(), *candidate], repetitions=7)
    for name, count, measurement in zip(["one image", "each of 8 restarts"], (1, 8), measurements, strict=True):
        image_gradient = baseline.outputs["image_gradient"]
        difference = ((measurement.outputs["image_gradient"] - image_gradient).norm() / image_gradient.norm()).item()
        require_valid(difference < GRADIENT_TOLERANCE, f"the gradients at one image differ by {difference:.0e}")
        units = (TIMED_STEPS, count * TIMED_STEPS)
        yield Row(f"A step, {name}", "breaching", baseline, measurement, f"image gradient {difference:.0e}", units)


def compare_time_to_quality(device: str) -> Iterator[Row]:
    """breaching's clock stops when it first comes near the best that it will reach, which it could not know."""
    work, truths = _build_workload(device, FULL_STEPS)
    implementations = [
        _install_breaching(),
        Implementation("bench.with_inversion", {"attack": ["attack=inversion"], "whole": True}),
    ]
    baseline, candidate = time_in_subprocesses(work, implementations, repetitions=VICTIMS, warm_ups=0)
    for victim, truth in enumerate(truths):
        trajectory = [
            (seconds, _compute_psnr(image, truth)) for seconds, image in baseline.outputs["trajectories"][victim]
        ]
        best = max(psnr for _, psnr in trajectory)
        needed = next(seconds for seconds, psnr in trajectory if psnr > best - PSNR_MARGIN)
        ((seconds, image),) = candidate.outputs["trajectories"][victim]
        require_valid(_compute_psnr(image, truth) >= best, f"fedbench stays below breaching's {best:.1f} dB")
        measurements = replace(baseline, seconds=needed), replace(candidate, seconds=seconds)
        check = f"{best:.1f} dB against {_compute_psnr(image, truth):.1f}"
        yield Row(f"To breaching's best PSNR, face {victim + 1}", "breaching", *measurements, check)


def _install_breaching() -> Implementation:
    return Implementation("bench.with_breaching", {}, install_peer("breaching"))


def _build_workload(device: str, steps: int) -> tuple[dict[str, Any], list[Tensor]]:
    """What both get, and the true images. breaching is also told the labels."""
    federation, attack = prepare_inversion([*SCENARIO, "attack=inversion"])
    knowledge, truths = attack.knowledge, [federation.trained_on(0, client) for client in range(VICTIMS)]
    model = attack.observed_updates[0].build_model(knowledge, 0).eval()
    work = {
        "scenario": SCENARIO,
        "device": device,
        "network": model.network,
        "gradients": [
            [seen.compute_gradient(knowledge)[name] for name in get_trainable_parameters(model)]
            for seen in attack.observed_updates
        ],
        "labels": [truth.labels for truth in truths],
        "probe": torch.rand(truths[0].images.shape, generator=torch.Generator().manual_seed(0)),
    }
    return work | {"steps": steps, "tv": TV}, [truth.images for truth in truths]


def _compute_psnr(image: Tensor, truth: Tensor) -> float:
    return -10 * (image.clamp(0, 1) - truth).square().mean().log10().item()
