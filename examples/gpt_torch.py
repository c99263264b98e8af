"""Trains a tiny GPT in float32, under each recipe, and with 8-bit optimizer state.

python examples/gpt_torch.py [--runs mxfp8 nvfp4] [--seeds 1] [--plot FILE]
"""

import gpt_task as task
import torch
from gpt_task import CONTEXT, HEADS, LAYERS, VOCABULARY, WIDTH
from torch import nn
from torch.nn import functional as F

from lowbit.torch_backend import optim, use_recipe


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embed.weight, std=WIDTH**-0.5)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * WIDTH**-0.5)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, rows):
        """The loss of predicting each character from those before it."""
        logits = self.lm_head(self.norm(self.blocks(self.embed(rows[:, :-1]) + self.positions)))
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def train(recipe, state_bits, seed):
    batches, validation = (torch.from_numpy(rows).long() for rows in task.data(seed))
    torch.manual_seed(seed)
    model = GPT()
    use_recipe(model, recipe, seed=seed)  # The one line. The embedding and the head stay wide.
    optimizer = optim.AdamW(
        model.parameters(), weight_decay=task.WEIGHT_DECAY, state_bits=state_bits
    )
    losses = []
    for rows, rate in zip(batches, task.schedule().tolist()):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = model(rows)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, model(validation).item()


if __name__ == "__main__":
    task.main("torch", train)
