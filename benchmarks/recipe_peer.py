"""The peer of recipe.py: GPT-2 with AdamW and a cosine schedule. Prints the held-out loss and seconds for each rate."""

import json
import math
import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional
from torch_peer import Plain

WARMUP = 0.2  # shorter ones stall it at these sizes


def initialize(model: Plain, layers: int) -> None:
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            torch.nn.init.constant_(weight, float(name.endswith("weight")))
        else:
            writes_to_stream = name.endswith(("out.weight", "mlp.3.weight"))
            std = 0.01 if name == "positions" else 0.02 / math.sqrt(2 * layers) if writes_to_stream else 0.02
            torch.nn.init.normal_(weight, std=std)


def main() -> None:
    given = SimpleNamespace(**json.loads(sys.argv[1]))
    train, held_out = (
        torch.from_numpy(np.load(given.rows)[name]).long().to(given.device) for name in ("train", "held_out")
    )
    model, steps, found = Plain(given).to(given.device), len(train), []

    def loss(inputs: torch.Tensor, targets: torch.Tensor, reduction: str = "mean") -> torch.Tensor:
        with torch.autocast(given.device, torch.bfloat16, enabled=given.precision == "bfloat16"):
            return functional.cross_entropy(
                model(inputs).flatten(0, 1), targets.flatten(), ignore_index=-1, reduction=reduction
            )

    def factor(step: int) -> float:
        done = step / steps
        return (
            (done + 1 / steps) / WARMUP
            if done < WARMUP
            else 0.55 + 0.45 * math.cos(math.pi * (done - WARMUP) / (1 - WARMUP))
        )

    compiled = torch.compile(loss)
    compiled(train[0, :, 0].clone(), train[0, :, 1].clone()).backward()
    for rate in given.rates:
        initialize(model, given.layers)
        decayed = {name for name, weight in model.named_parameters() if name.startswith("body") and weight.ndim == 2}
        groups = [
            {
                "params": [w for name, w in model.named_parameters() if (name in decayed) == decays],
                "weight_decay": 0.1 * decays,
            }
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.99), fused=True)
        schedule, start = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), time.perf_counter()
        for rows in train:
            optimizer.zero_grad()
            (last := compiled(rows[:, 0].clone(), rows[:, 1].clone())).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        last.item()  # waits for the device
        seconds = time.perf_counter() - start
        with torch.no_grad():
            nats = sum(loss(rows[:, 0], rows[:, 1], "sum").item() for rows in held_out.split(64))
        found.append((nats / (held_out[:, 1] >= 0).sum().item(), seconds))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
