"""The schema of `fl=capture`."""

from fedbench.settings import Settings


class Capture(Settings):
    """An update from the user's training, which is attacked instead of a simulated federation.

    Attributes:
        path: The capture directory.
        truth: A directory of the images that the client trained on, which only evaluation reads.
    """

    path: str | None
    truth: str | None
