"""The `logger` group."""

import os
from typing import Literal

from fedbench.settings import Settings


class Logger(Settings):
    """Logging to Weights & Biases.

    Attributes:
        mode: `auto` logs online if the user is logged in, and otherwise offline.
        project: The W&B project.
        entity: The W&B user or team.
        private_images: Whether to log images and settings that may derive from private data.
    """

    mode: Literal["auto", "online", "offline", "disabled"]
    project: str = "fedbench"
    entity: str | None = None
    private_images: bool = False

    @property
    def enabled(self) -> bool:
        return "disabled" not in (self.mode, os.environ.get("WANDB_MODE"))
