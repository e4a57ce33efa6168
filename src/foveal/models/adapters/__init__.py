"""What trains on a pretrained backbone. `foveal.registry.ADAPTERS` names each kind."""

from foveal.models.adapters.base import DEFAULT_ADAPTER, PROBE, Adapter, holds_backbone, needs_backbone

__all__ = ["DEFAULT_ADAPTER", "PROBE", "Adapter", "holds_backbone", "needs_backbone"]
