"""The peer: a GPT-2 training step in compiled PyTorch. It runs in an environment of its own, driven by step.py.

It answers each line of JSON, a shape and a number of steps, with tokens per second. A new shape is compiled first.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Plain(nn.Module):
    def __init__(self, shape: SimpleNamespace) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(shape.vocab, shape.width))
        self.positions = nn.Parameter(0.01 * torch.randn(shape.context, shape.width))
        blocks = [Block(shape.width, shape.heads) for _ in range(shape.layers)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(shape.width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.body(functional.embedding(tokens, self.embedding) + self.positions) @ self.embedding.T


class Stock(nn.Module):
    def __init__(self, shape: SimpleNamespace) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        sizes = {"n_layer": shape.layers, "n_embd": shape.width, "n_head": shape.heads, "n_positions": shape.context}
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
        config = GPT2Config(vocab_size=shape.vocab, activation_function="gelu_pytorch_tanh", **sizes, **no_dropout)
        self.model = GPT2LMHeadModel(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits


@functools.lru_cache(maxsize=2)
def trainer(settings: str) -> Callable[[int], float]:
    shape = SimpleNamespace(**json.loads(settings))
    model = {"plain": Plain, "transformers": Stock}[shape.implementation](shape).to(shape.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    batches = torch.randint(shape.vocab, (8, 2, shape.batch, shape.context), device=shape.device)

    @torch.compile(dynamic=False)
    def loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(shape.device, torch.bfloat16, enabled=shape.precision == "bfloat16"):
            return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    def tokens_per_second(steps: int) -> float:
        start = time.perf_counter()
        for step in range(steps):
            loss(*(part.clone() for part in batches[step % len(batches)])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if shape.device == "cuda":
            torch.cuda.synchronize()
        return steps * shape.batch * shape.context / (time.perf_counter() - start)

    return tokens_per_second


if __name__ == "__main__":
    for line in sys.stdin:
        settings, steps = json.loads(line)
        print(trainer(json.dumps(settings))(steps), flush=True)
