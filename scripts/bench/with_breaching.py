"""Inverting Gradients in breaching. A repetition searches for the next victim's image, and notes its trajectory."""

import time
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from bench.protocol import iter_repetitions, load_workload, save_outputs

Trajectory = list[tuple[float, Tensor]]  # seconds, and the image then
RECORD_INTERVAL = 10  # steps


def search(attacker: Any, models: list[nn.Module], shared: list[dict[str, Any]], stats: Any) -> Trajectory:
    trajectory: Trajectory = []
    started, objective = time.perf_counter(), type(attacker)._compute_objective

    def record_objective(candidate: Tensor, *arguments: Any) -> Any:
        if arguments[-1] % RECORD_INTERVAL == 0:
            trajectory.append((time.perf_counter() - started, (candidate.detach().cpu() + 1) / 2))
        return objective(attacker, candidate, *arguments)

    attacker._compute_objective = record_objective
    attacker._run_trial(models, shared, shared[0]["metadata"]["labels"], stats, trial=0)
    return trajectory


def main() -> None:
    work = load_workload()
    torch.jit.script = lambda function: function  # type: ignore[attr-defined]  # torch no longer has it
    import breaching

    torch.manual_seed(0)
    network, device = work["network"].to(work["device"]), torch.device(work["device"])
    overrides = [f"optim.max_iterations={work['steps']}", f"regularization.total_variation.scale={work['tv']}"]
    config = breaching.get_attack_config("invertinggradients", overrides)
    attacker = breaching.attacks.prepare_attack(
        network, nn.CrossEntropyLoss(), config, {"device": device, "dtype": torch.float32}
    )
    about = SimpleNamespace(shape=work["probe"].shape[1:], mean=[0.5] * 3, std=[0.5] * 3, modality="vision")
    payload = [{"parameters": list(network.parameters()), "buffers": list(network.buffers()), "metadata": about}]
    victims: list[list[dict[str, Any]]] = [
        [{"gradients": each, "buffers": None, "metadata": {"num_data_points": 1, "local_hyperparams": None}}]
        for each in work["gradients"]
    ]
    for shared, labels in zip(victims, work["labels"], strict=True):
        shared[0]["metadata"]["labels"] = labels.to(device)
        models, _, stats = attacker.prepare_attack(payload, shared)

    trajectories = [
        search(attacker, models, victims[repetition % len(victims)], stats) for repetition in iter_repetitions()
    ]

    probe, first = (2 * work["probe"].to(device) - 1).requires_grad_(), victims[0][0]
    distance = attacker.objective(models[0], first["gradients"], probe, first["metadata"]["labels"])[0]
    save_outputs(trajectories=trajectories, image_gradient=2 * torch.autograd.grad(distance, probe)[0].cpu())


if __name__ == "__main__":
    main()
