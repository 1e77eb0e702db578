"""The MTP layer as transformers has it."""

import torch
from transformers.modeling_layers import MtpModel

from support import oracle


def published_mtp(folder):
    model = oracle.model(folder)
    layer = model.config.num_hidden_layers
    model._keys_to_ignore_on_load_unexpected = {rf"model\.layers\.{layer}\..*"}
    return model, MtpModel.from_pretrained(model)


def ahead(mtp, states, following):
    positions = torch.arange(1, following.shape[1] + 1)[None]
    return mtp.forward_layer(0, states, positions, None, input_ids=following)
