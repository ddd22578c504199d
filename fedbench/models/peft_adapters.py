"""Merging a user's PEFT adapter into its base model."""

from typing import Any

from peft import PeftConfig, PeftModel, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from fedbench.models.model_files import ModelFiles


def merge_adapter(network: Any, files: ModelFiles) -> Any:
    """Return `network` with the adapter in `files` merged into its weights, so that new adapters start from it."""
    config = PeftConfig.from_pretrained(files.name, revision=files.revision)
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise ValueError(f"its {type(config).__name__} adds virtual tokens, which cannot be merged.")
    _resize_embeddings(network, load_peft_weights(files.name, device="cpu", revision=files.revision))
    adapted = PeftModel(network, config)
    try:
        loaded = adapted.load_adapter(
            files.name,
            "default",
            torch_device="cpu",
            key_mapping=getattr(network, "_checkpoint_conversion_mapping", {}),
            strict_adapter_check="ignore",
            revision=files.revision,
        )
    except KeyError as error:
        raise ValueError(f"its adapter has no weights for {error}.") from error
    if loaded.missing_keys:
        raise ValueError(f"its adapter has no weights for {min(loaded.missing_keys)}.")
    # PEFT saves resized embeddings that are in modules_to_save a second time, under a name that it does not load.
    if unused_names := [name for name in loaded.unexpected_keys if not name.endswith(".modules_to_save.weight")]:
        raise ValueError(f"its base model has no layer for the adapter's {min(unused_names)}.")
    _untie_adapted_layers(adapted)
    return adapted.merge_and_unload(safe_merge=True)


def _resize_embeddings(network: Any, adapter_weights: dict[str, Tensor]) -> None:
    """Match the vocabulary of an adapter that was trained with added tokens, and so stores whole embeddings."""
    if (output_layer := network.get_output_embeddings()) is None:
        return
    input_layer = network.get_input_embeddings()
    layer_names = {layer: name for name, layer in network.named_modules()}
    row_counts = {
        layer: len(weight)
        for layer in (input_layer, output_layer)
        for suffix in ("weight", "base_layer.weight")
        if (weight := adapter_weights.get(f"base_model.model.{layer_names[layer]}.{suffix}")) is not None
    }
    if (row_count := max(row_counts.values(), default=None)) in (None, len(input_layer.weight)):
        return
    for layer in (input_layer, output_layer):
        if layer not in row_counts and input_layer.weight is not output_layer.weight:
            raise ValueError(f"its adapter has {row_count} tokens but no weights for {layer_names[layer]}.")
    network.resize_token_embeddings(row_count, mean_resizing=False)


def _untie_adapted_layers(adapted: nn.Module) -> None:
    """Merging into a tied weight would also change the other layer that shares it."""
    weight_ids = [id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False)]
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            layer = module.get_base_layer()
            if weight_ids.count(id(weight := getattr(layer, "weight", None))) > 1 and weight is not None:
                layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
