"""Real text and photographs that need no download: Python's own manual, and those of scikit-learn and scikit-image."""

from __future__ import annotations

import re
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

# scikit-image's colour photographs that are in its wheel.
_SCIKIT_IMAGE = ("astronaut", "chelsea", "coffee", "rocket")


def sentences(count: int, seed: int = 0) -> list[str]:
    """All different: mostly single sentences, and some whole paragraphs."""
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    prose = [text for text in dict.fromkeys(paragraphs) if re.fullmatch(r"[A-Z].{20,}[.:]", text)]
    random = np.random.default_rng(seed)
    pieces = [[text] if random.random() < 0.2 else re.split(r"(?<=\.) (?=[A-Z])", text) for text in prose]
    texts = list(dict.fromkeys(text for piece in pieces for text in piece))
    return [texts[position] for position in random.choice(len(texts), count, replace=False)]


def crops(count: int, seed: int = 0, size: int = 224) -> NDArray[np.float32]:
    """[count, 3, size, size] from 0 to 1: squares of at least half a photograph's height, some of them mirrored."""
    import skimage.data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs = [*load_sample_images().images, *(getattr(skimage.data, name)() for name in _SCIKIT_IMAGE)]
    photographs.append(skimage.data.stereo_motorcycle()[0])
    random, squares = np.random.default_rng(seed), []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        height, width, _ = photograph.shape
        side = int(min(height, width) * random.uniform(0.5, 1))
        top, left = random.integers(height - side + 1), random.integers(width - side + 1)
        square = photograph[top : top + side, left : left + side][:, :: random.choice([1, -1])]
        squares.append(np.asarray(Image.fromarray(square).resize((size, size), Image.Resampling.BILINEAR)))
    return np.ascontiguousarray(np.stack(squares).transpose(0, 3, 1, 2), np.float32) / np.float32(255)
