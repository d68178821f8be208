"""What stock `transformers` makes of each folder. It runs in the peer's environment."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

question, answers = json.load(sys.stdin), []
for folder in question["folders"]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    prompt = tokenizer(question["prompt"], return_tensors="pt")
    with torch.inference_mode():
        written = [
            model.generate(**prompt, max_new_tokens=12, num_beams=beams)[0, prompt.input_ids.shape[1] :].tolist()
            for beams in (1, 3)
        ]
        logits = model(**prompt).logits[0].tolist()
    tokens = tokenizer(question["texts"]).input_ids
    faults = [str(fault) for faults in loading.values() for fault in faults]
    answers.append([type(model).__name__, faults, tokens, tokenizer.batch_decode(tokens), logits, written])
    model.to(torch.bfloat16).save_pretrained(f"{folder}-again", max_shard_size="20KB")
    tokenizer.save_pretrained(f"{folder}-again")
print(json.dumps(answers))
