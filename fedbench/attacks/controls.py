"""Images made without the victim's updates, from which an attack's control starts."""

import torch
from torch import Tensor

from fedbench.tasks.classification import LabelledImages

SHRINKAGE_COUNT = 5  # a class mean is computed as if the class also had this many copies of the overall mean


def sample_surrogate_images(labels: Tensor, *sources: LabelledImages) -> LabelledImages:
    """Sample an image for each of `labels`, sorted by class, from the first of `sources` that has the class.

    A class that no source has, such as an unknown person, is replaced by a random class of the first source.
    """
    parts, first = [], sources[0]
    for label, count in zip(*labels.unique(return_counts=True), strict=True):
        fallback = first.images[first.labels == first.labels[torch.randint(len(first), ())]]
        pool = next((source.images[source.labels == label] for source in sources if label in source.labels), fallback)
        indices = torch.randperm(len(pool))[torch.arange(int(count)) % len(pool)]
        parts.append(LabelledImages(pool[indices], label.repeat(int(count))))
    return LabelledImages.join(parts)


def compute_class_mean_images(labels: Tensor, public: LabelledImages) -> LabelledImages:
    """Return the mean `public` image of each of `labels`, shrunk toward the overall mean for small classes."""
    overall_mean = public.images.mean(0)
    classes, class_indices = labels.unique(return_inverse=True)
    is_member = (public.labels == classes[:, None]).to(overall_mean)
    totals = (is_member @ public.images.flatten(1)).view(-1, *overall_mean.shape) + SHRINKAGE_COUNT * overall_mean
    return LabelledImages((totals / (is_member.sum(1) + SHRINKAGE_COUNT).view(-1, 1, 1, 1))[class_indices], labels)
