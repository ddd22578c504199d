"""A small untrained Llama with its own tokenizer, which needs no download."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from fedbench._internal.cache import compute_fingerprint
from fedbench.models.language.pretrained import PretrainedBase

END_TOKEN = "<|end|>"


@dataclass(frozen=True)
class TinySource:
    """Everything that determines the untrained model.

    Attributes:
        layers: The number of transformer blocks.
        width: The hidden size.
        words: The space-separated words that are single tokens.
    """

    layers: int
    width: int
    words: str = ""

    def compute_digest(self) -> str:
        return compute_fingerprint([self, version("transformers")])

    def load(self) -> PretrainedBase:
        tokenizer = build_byte_tokenizer(self.words.split())
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=self.width,
            intermediate_size=2 * self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=4,
            initializer_range=self.width**-0.5,  # with less, the frozen output layer could not give large logits
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
        )
        return PretrainedBase(LlamaForCausalLM(config), tokenizer)


def build_byte_tokenizer(words: Sequence[str]) -> PreTrainedTokenizerFast:
    """Build a tokenizer with one token for each of `words`, with or without a leading space, and one for each byte."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces = {piece for word in words for text in (word, f" {word}") for piece, _ in splitter.pre_tokenize_str(text)}
    vocabulary = {piece: index for index, piece in enumerate(sorted(pieces | set(splitter.alphabet())))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_TOKEN)
