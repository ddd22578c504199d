"""Schemas of the language models in the `model` group. The files in conf/model describe each setting."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveInt

from fedbench.settings import OnText

if TYPE_CHECKING:
    from fedbench.models.language.adapted import BaseModelSource, LanguageModel

Precision = Literal["auto", "bfloat16", "float32"]


class LoraModel(OnText):
    """A frozen base model with LoRA adapters. The fields are the arguments of `LanguageModel`."""

    rank: PositiveInt
    alpha: PositiveInt
    modules: Annotated[list[str], Field(min_length=1)] | Literal["all-linear"] | None
    max_tokens: Annotated[int, Field(ge=8)]
    max_answer_tokens: PositiveInt

    @abstractmethod
    def resolve_source(self) -> BaseModelSource:
        """Return everything that determines the frozen weights."""

    def __call__(self, shape: tuple[int, ...], classes: int) -> LanguageModel:
        from fedbench.models.language.adapted import LanguageModel

        source = self.resolve_source()
        return LanguageModel(source, self.rank, self.alpha, self.modules, self.max_tokens, self.max_answer_tokens)


class CausalModel(LoraModel):
    """The pretrained model or PEFT adapter `name`, a hub ID or a directory, with frozen weights of type `dtype`."""

    name: str
    dtype: Precision

    def resolve_source(self) -> BaseModelSource:
        from fedbench.models.language.pretrained import resolve_source

        return resolve_source(self.name, self.dtype, "model")


class TinyModel(LoraModel):
    """An untrained Llama. `layers`, `width` and `words` are the fields of `TinySource`."""

    layers: PositiveInt
    width: Annotated[int, Field(gt=0, multiple_of=8)]
    words: str

    def resolve_source(self) -> BaseModelSource:
        from fedbench.models.language.tiny import TinySource

        return TinySource(self.layers, self.width, self.words)
