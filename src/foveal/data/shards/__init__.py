"""WebDataset shards."""


def is_shards(data: object) -> bool:
    return isinstance(data, str) and data.endswith(".tar")
