"""IA-DETR: the detector that finds objects from one example, and the backbones under it."""
