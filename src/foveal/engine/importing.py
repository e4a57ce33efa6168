"""A published checkpoint as a model folder."""

from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo

from foveal.console import Console
from foveal.data.io.text import read_text
from foveal.engine.saving import save
from foveal.errors import ConfigError
from foveal.models.checkpoints import import_checkpoint
from foveal.models.defocus.dense import DenseBackbone
from foveal.text import normalise


def import_as_folder(
    checkpoint: str,
    name: str,
    *,
    out: str,
    image_size: int | None = None,
    classes: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """`classes` is a text file with a name on each line. `settings` are those of `import_checkpoint`."""
    model = import_checkpoint(checkpoint, name, **settings)
    if isinstance(model, DenseBackbone):
        raise ConfigError(f"{checkpoint} is a detector's, and has no classes. Use foveal.import_checkpoint in Python.")
    names = None
    if classes is not None:
        names = [normalise(line.strip()) for line in read_text(Path(classes)).split("\n") if line.strip()]
        if not len(set(names)) == len(names) == model.num_classes:
            raise ConfigError(
                f"{classes} has {len(names)} names, {len(set(names))} of them different, but the model has "
                f"{model.num_classes} classes. Give one name on each line, in the model's order."
            )
    elif model.num_classes == 1000:
        names = ImageNetInfo().label_names()
        Console().say("Note: Took the 1,000 classes for ImageNet's, named as its folders are. --classes gives others.")
    return save(model, out, classes=names, image_size=image_size, overwrite=overwrite)
