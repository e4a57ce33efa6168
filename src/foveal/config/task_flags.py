"""The flags of `eval`, `predict` and `explain` that only some tasks or modalities take. Help loads them without torch.

A flag applies to a model if it is one of the modality's `reader_settings`, or if the last part of its name is a keyword
argument of the method that the command calls.
"""

# The commands, the flag, its placeholder and its help. A TEXT may be given several times, and a FILE is an input.
_READERS = "eval predict explain"
TASK_FLAGS = [
    ("eval", "--unseen", "CLASS,...", "For boxes: classes that the model must not have been trained on."),
    ("eval", "--detect.draws", "N", "For boxes: examples to try of each class. Default: the run's."),
    ("eval", "--detect.absent", "N", "For boxes: absent classes to ask of an image. Default: the run's."),
    ("eval", "--detect.tile", "N", "For boxes: the smallest tile of a large image. Default: the run's."),
    ("eval", "--segment.unmasked", "background|skip", "What an image with no mask is. Default: the run's."),
    ("predict", "--top-k", "N", "Give this many answers for each input. Default: 1 label, or 10 matches."),
    ("predict", "--text", "TEXT", "A text to classify, or to rank for each image. Give the flag once for each."),
    ("predict", "--texts", "FILE", "For captions: texts to rank, one on each line or in a caption file."),
    ("predict", "--query", "TEXT", "For captions: a text for which to rank the images."),
    ("predict explain", "--threshold", "X", "For boxes: the least score, from 0 to 1. Default: the model's own."),
    ("predict", "--share", "X", "For completion: read only this random fraction of each image's pixels."),
    (_READERS, "--budget", "X", "For images in tiles: read only this fraction of them, chosen from a coarse view."),
    ("explain", "--text", "TEXT", "A text, in place of INPUT. Give the flag twice for a pair."),
    ("explain", "--row", "N", "Which series, text or row of the file, counted from 1. Default: 1."),
    ("explain", "--label", "CLASS", "For a classifier: draw the evidence for this class. Default: the predicted one."),
    ("explain", "--attention", None, "For a classifier: draw every layer's attention, in place of the evidence."),
    ("explain", "--layer", "N", "Draw the attention of this layer alone. Counted from 0, and -1 is the last."),
    (_READERS, "--encoding", "NAME", "That of every text file, such as cp1251. Default: recognised for each file."),
    (_READERS, "--context", "FILE", "For a table: the context rows to predict from. Default: the saved ones."),
    ("predict", "--grid", "STEP", "For a table: write a map with cells of this side to --out map.tif."),
    ("predict", "--crs", "EPSG:N", "That map's reference system. Default: EPSG:4326 for degrees, or else none."),
    (_READERS, "--table.day-first", "true|false", "Whether 01/02/2024 is in February, if no date shows it."),
    (_READERS, "--target", "COL", "This file's column of labels. Default: as in training."),
    (_READERS, "--series.id", "COL", "This file's column of series' names. Default: as in training."),
    (_READERS, "--series.time", "COL", "This file's column of times. Default: as in training."),
    (_READERS, "--text.columns", "COL", "This file's column of texts. Default: as in training."),
]
