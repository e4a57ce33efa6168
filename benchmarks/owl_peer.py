"""transformers' image-guided OWL-ViT, split into the steps of `image_guided_detection` so that each can be kept."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoImageProcessor, OwlViTForObjectDetection

NAME = "google/owlvit-base-patch32"


class Peer:
    def __init__(self, cache: Path | None = None) -> None:
        self.model = OwlViTForObjectDetection.from_pretrained(NAME).eval().requires_grad_(False)
        self.processor, self.cache = AutoImageProcessor.from_pretrained(NAME), cache

    def _feature_map(self, image: Image.Image) -> Tensor:
        pixels = self.processor(images=image.convert("RGB"), return_tensors="pt")["pixel_values"]
        return self.model.image_embedder(pixel_values=pixels)[0]

    def _kept(self, key: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if self.cache is None:
            return make()
        file = self.cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.safetensors"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file(make(), file.with_suffix(".part"))
            file.with_suffix(".part").rename(file)
        return load_file(file)

    def query(self, path: Path, box: list[int]) -> Tensor:
        """The embedding of a crop, with shape (1, 1, 512)."""

        def make() -> dict[str, Tensor]:
            features = self._feature_map(Image.open(path).crop(box))
            return {"query": self.model.embed_image_query(features.flatten(1, 2), features)[0]}

        return self._kept(f"{path.name} {box}", make)["query"]

    def target(self, path: Path) -> dict[str, Tensor]:
        def make() -> dict[str, Tensor]:
            features = self._feature_map(Image.open(path))
            flat = features.flatten(1, 2)
            return {"features": flat, "boxes": self.model.box_predictor(flat, features)[0]}

        return self._kept(path.name, make)

    def logits(self, target: dict[str, Tensor], queries: Tensor) -> Tensor:
        """(queries, cells). Raw, since its own post-processing rescales each image's scores, which harms pooled AP."""
        return self.model.class_predictor(target["features"], queries)[0][0].T
