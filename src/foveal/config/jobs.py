"""The built-in jobs, each a task on a modality, by which a setting declares where it has an effect."""

from collections.abc import Set

Job = tuple[str, str]

_MODALITIES = {"images": "images", "table": "a table", "clouds": "point clouds", "series": "series", "text": "texts"}
_DESCRIPTIONS = {
    ("classify", "images"): "labelled images",
    ("segment", "images"): "images with masks",
    ("match", "images"): "images and captions",
    ("detect", "images"): "images with boxes",
    ("complete", "images"): "images to complete",
    ("regress", "table"): "a table (--target and --coords)",
    ("classify", "clouds"): "point clouds with one label each",
    ("segment", "clouds"): "point clouds labelled point by point",
    ("classify", "series"): "series with one label each",
    ("segment", "series"): "series labelled point by point",
    ("classify", "text"): "texts",
}
JOBS = frozenset(_DESCRIPTIONS)


def tasks(*names: str) -> frozenset[Job]:
    """The jobs with one of these tasks. Combine such sets with &, | and -."""
    return frozenset(job for job in JOBS if job[0] in names)


def modalities(*names: str) -> frozenset[Job]:
    return frozenset(job for job in JOBS if job[1] in names)


def image_tasks(*names: str) -> frozenset[Job]:
    return tasks(*names) & modalities("images")


def describe(jobs: Set[Job], beside: str | None = None) -> str:
    """In words. A modality's name stands for all of its jobs, or for several if it is not the one `beside`."""
    words = []
    for modality, noun in _MODALITIES.items():
        own = [text for job, text in _DESCRIPTIONS.items() if job in jobs and job[1] == modality]
        is_whole = modality != beside or modalities(modality) <= jobs
        words += [noun] if len(own) > 1 and is_whole else own
    return " or ".join(words)
