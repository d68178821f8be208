"""What stock `transformers` makes of each folder's tokenizer. It runs in the peer's environment."""

import json
import sys

from transformers import AutoTokenizer

question, answers = json.load(sys.stdin), []
for folder in question["folders"]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(question["texts"], add_special_tokens=False).input_ids
    roles = {role: getattr(tokenizer, role) for role in ("bos_token", "eos_token", "pad_token", "chat_template")}
    opening = tokenizer("").input_ids
    answers.append({"tokens": tokens, "texts": tokenizer.batch_decode(tokens), "roles": roles, "opening": opening})
print(json.dumps(answers))
