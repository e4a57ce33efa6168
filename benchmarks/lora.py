"""The peer of the prompt methods: peft's LoRA on the stock transformers model, inside foveal's training recipe."""

import peft
import transformers
from torch import Tensor, nn

from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.pretrained.trunk import PretrainedTrunk


class LoraViT(PretrainedTrunk):
    """Rank 8 on the queries and values, as in the LoRA paper."""

    def __init__(self, like: PretrainedTrunk, name: str) -> None:
        super().__init__(like.vit, None, pool="cls")
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*\.(q_proj|v_proj|query|value)")
        stock = peft.get_peft_model(transformers.AutoModel.from_pretrained(name), config).get_base_model().eval()
        self.lora = nn.ParameterList(p for p in stock.parameters() if p.requires_grad)
        # Not as a submodule, so that the frozen weights are neither counted nor saved.
        self.encode = lambda tokens: stock.layernorm(stock.encoder(tokens).last_hidden_state[:, 0])

    def pooled(self, images: Tensor) -> Tensor:
        return self.encode(self.vit.embed(images))


def with_lora(model: AdaptedModel) -> AdaptedModel:
    model.trunk = LoraViT(model.trunk, model.describe()["backbone"]["name"])
    return model
