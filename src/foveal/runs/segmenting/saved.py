"""What a segmenter's folder holds beside its image tower."""

from foveal.config import checked, from_dict
from foveal.data.layouts.masks import Legend
from foveal.models.classifier import Classifier
from foveal.models.segmenter import Segmenter, build_segmenter
from foveal.storage.restoring import SavedFolder


def segmenter_on(tower: Classifier, saved: SavedFolder) -> tuple[Segmenter, Legend]:
    with saved.reading():
        legend, spec = from_dict(Legend, saved.config["legend"], "legend."), saved.config["segmenter"]
        count, parts = checked(spec["num_classes"], int, "num_classes"), (legend.classes, legend.values, legend.colours)
        if {len(each) for part in parts for each in (part, set(part))} != {count}:
            raise ValueError("its legend does not match its model")
        stored = *legend.values, *legend.ignored
        if not all(0 <= colour < 2**24 for colour in legend.colours) or not all(-(2**31) <= x < 2**31 for x in stored):
            raise ValueError("its legend has a value or a colour that no mask can hold")
        if saved.config["preprocessing"]["fit"] == "crop":
            raise ValueError("it crops its images, and every pixel needs a class")
    with saved.building():
        model = build_segmenter(tower, spec | {"num_classes": count})
    saved.fill(model)
    model.legend = saved.config["legend"]
    return model, legend
