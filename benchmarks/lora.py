"""The peer of the adapters: peft's LoRA on the stock transformers model, inside foveal's training recipe."""

from typing import Any
from unittest.mock import patch

import peft
import transformers
from torch import Tensor, nn

from foveal.models.pretrained import adapted
from foveal.models.pretrained.hub import DEFAULT_BACKBONE
from foveal.models.pretrained.trunk import PretrainedTrunk

# A prompt method with no prompts trains nothing else. The learning rate was chosen on validation data.
SETTINGS = {"model": "vpt_deep", "arch.num_prompts": 0, "lr": 2e-3}


class PeftTrunk(PretrainedTrunk):
    """Rank 8 on the queries and values, as in the LoRA paper."""

    def __init__(self, vit: Any) -> None:
        super().__init__(vit, None, pool="cls")
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*\.(q_proj|v_proj|query|value)")
        stock = transformers.AutoModel.from_pretrained(DEFAULT_BACKBONE)
        stock = peft.get_peft_model(stock, config).get_base_model().eval()
        self.lora = nn.ParameterList(p for p in stock.parameters() if p.requires_grad)
        # Not as a submodule, so that the frozen weights are neither counted nor saved.
        self.encode = lambda tokens: stock.layernorm(stock.encoder(tokens).last_hidden_state[:, 0])

    def pooled(self, images: Tensor) -> Tensor:
        return self.encode(self.vit.embed(images))


def using_peft() -> Any:
    """Within this, a run with `SETTINGS` trains peft's LoRA. Its probe, which has no prompts, stays as it is."""

    def trunk(vit: Any, prompts: Any, **options: Any) -> PretrainedTrunk:
        return PretrainedTrunk(vit, None, **options) if prompts is None else PeftTrunk(vit)

    return patch.object(adapted, "PretrainedTrunk", trunk)
