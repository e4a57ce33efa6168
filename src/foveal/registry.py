"""Every task, modality, layout and adapter by name. Each is imported when it is first used."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from foveal.errors import ConfigError


def resolve(entry: Any) -> Any:
    """An entry is the object itself, or "module:name" for one in foveal."""
    if not isinstance(entry, str):
        return entry
    module, _, attribute = entry.partition(":")
    return getattr(import_module(f"foveal.{module}"), attribute)


class Registry(Mapping[str, Any]):
    def __init__(self, kind: str, entries: Mapping[str, Any]) -> None:
        self.kind, self._entries = kind, dict(entries)

    def __getitem__(self, name: str) -> Any:
        return resolve(self._entries[name])

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def register(self, name: str, entry: Any) -> None:
        """A name of your own can be registered again, as when a notebook's cell reruns. foveal's cannot."""
        if isinstance(self._entries.get(name), str):
            raise ConfigError(f"foveal already has a {self.kind} named {name!r}. Choose another name.")
        self._entries[name] = entry


ADAPTERS = Registry(
    "adapter",
    {
        "lspt": "models.adapters.prompts:LSPT",
        "gapt": "models.adapters.prompts:GaPT",
        "vpt_deep": "models.adapters.prompts:VPTDeep",
        "vpt_shallow": "models.adapters.prompts:VPTShallow",
        "lora": "models.adapters.lora:LoRA",
        "linear": "models.adapters.linear:LinearProbe",
        "finetune": "models.adapters.finetune:FineTuning",
    },
)
TASKS = Registry(
    "task",
    {
        "classify": "tasks.classify:Classification",
        "segment": "tasks.segment:Segmentation",
        "regress": "tasks.regress:Regression",
        "match": "tasks.match:Matching",
        "detect": "tasks.detect.task:Detection",
        "complete": "tasks.complete:Completion",
        "query": "tasks.query:Query",
    },
)
MODALITIES = Registry(
    "modality",
    {
        "images": "data.modalities.images:Images",
        "tiles": "data.modalities.tiles:Tiles",
        "clouds": "data.modalities.clouds:Clouds",
        "series": "data.modalities.series:Series",
        "text": "data.modalities.texts:Texts",
        "table": "data.modalities.tables:Tables",
        "tensors": "data.modalities:Modality",
    },
)
LAYOUTS = Registry(
    "layout",
    {
        "shards": "data.layouts.shards:LAYOUT",
        "boxes": "data.layouts.boxes:LAYOUT",
        "captions": "data.layouts.captions:LAYOUT",
        "masks": "data.layouts.masks:LAYOUT",
        "classes": "data.layouts.labels:LAYOUT",
        "unlabelled": "data.layouts.unlabelled:LAYOUT",
        "clouds": "data.layouts.clouds:LAYOUT",
        "series": "data.layouts.series:LAYOUT",
        "text": "data.layouts.texts:LAYOUT",
        "table": "data.layouts.table:LAYOUT",
    },
)
