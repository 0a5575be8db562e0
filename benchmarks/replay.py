"""What tracing a failure in distilgpt2 costs, in ordinary steps. Needs `transformers`."""

import statistics

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from benchmarks.norms import seconds
from lightning_gradwatch import find_origin


class Planted(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return nn.functional.gelu(x) + self.function(x)


FAILURES = {"forward": lambda x: x.log(), "backward": lambda x: (x * 0).sqrt()}


def main():
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager").train()
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=0), torch.randint(50000, (4, 64))
    mask = torch.arange(64) < torch.tensor([[64], [60], [40], [20]])

    def loss():
        return model(tokens, attention_mask=mask, labels=tokens).loss

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    ordinary = statistics.median(seconds(step) for _ in range(5))
    # Early in the forward, or late in it for the backward, a failure spoils the most that has to be followed.
    for (phase, function), block in zip(FAILURES.items(), (0, 5), strict=True):
        mlp, found = model.transformer.h[block].mlp, []
        healthy, mlp.act = mlp.act, Planted(function)
        cost = seconds(lambda found=found: found.append(find_origin(loss, model)))
        mlp.act = healthy
        assert (found[0].phase, found[0].layer) == (phase, f"transformer.h.{block}.mlp.act")
        print(f"A failure in the {phase} of block {block}: {cost / ordinary:.1f} steps")


if __name__ == "__main__":
    main()
