"""The peer, the `transformers` Trainer, in an environment of its own, driven by finetune.py.

Its argument is the recipe. It answers each list of examples on standard input with the seconds of an epoch's steps.
"""

import contextlib
import json
import sys
import tempfile
import time

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


class Classifier(torch.nn.Module):
    """The stock language model and its loss, with a linear head on the last token's state."""

    def __init__(self, recipe: dict) -> None:
        super().__init__()
        dropout = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), recipe["dropout"])
        self.language = transformers.AutoModelForCausalLM.from_pretrained(recipe["model"], dtype="float32", **dropout)
        self.language.resize_token_embeddings(self.language.config.vocab_size + 3)
        linear = torch.nn.Linear(self.language.config.hidden_size, recipe["classes"])
        self.head, self.aux_weight = (
            torch.nn.Sequential(torch.nn.Dropout(recipe["dropout"]), linear),
            recipe["aux_weight"],
        )

    def forward(self, input_ids: torch.Tensor, lengths: torch.Tensor, labels: torch.Tensor) -> dict:
        # Padding is on the right, so causal attention needs no mask.
        hidden = self.language.base_model(input_ids.clamp(min=0)).last_hidden_state
        loss = torch.nn.functional.cross_entropy(self.head(hidden[torch.arange(len(hidden)), lengths - 1]), labels)
        if self.aux_weight:
            logits = self.language.lm_head(hidden[:, :-1]).flatten(0, 1)
            loss = loss + self.aux_weight * torch.nn.functional.cross_entropy(logits, input_ids[:, 1:].flatten())
        return {"loss": loss}


def pad_to_longest(rows: list[dict]) -> dict:
    sequences = [torch.tensor(row["input_ids"]) for row in rows]
    return {
        "input_ids": pad_sequence(sequences, batch_first=True, padding_value=-100),
        "lengths": torch.tensor(list(map(len, sequences))),
        "labels": torch.tensor([row["label"] for row in rows]),
    }


class Clock(transformers.TrainerCallback):
    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.start


def main() -> None:
    recipe, clock = json.loads(sys.argv[1]), Clock()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=recipe["batch"],
            num_train_epochs=1,
            bf16=recipe["precision"] == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        model = Classifier(recipe).to(arguments.device)
        for weight in model.parameters():
            weight.data = weight.data.clone()  # out of the mapped file, whose pages the system may drop
        # The Trainer's own default, made here so that its state lasts from one epoch to the next.
        optimizer = torch.optim.AdamW(
            model.parameters(), recipe["rate"], weight_decay=recipe["weight_decay"], fused=True
        )
        for line in sys.stdin:
            with contextlib.redirect_stdout(None):
                options = {"train_dataset": json.loads(line), "optimizers": (optimizer, None), "callbacks": [clock]}
                transformers.Trainer(model, arguments, pad_to_longest, **options).train()
            print(clock.seconds, flush=True)


if __name__ == "__main__":
    main()
