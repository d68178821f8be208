"""The peers, lm-evaluation-harness and `transformers`, in an environment of their own, driven by inference.py.

Its arguments are the model, the precision and the device. It answers each job on standard input with a line of JSON.
"""

import json
import sys
import time

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM


def loglikelihood(peer: HFLM, pairs: list[list[str]], batch: int) -> list[float]:
    peer.batch_size_per_gpu = batch
    requests = [Instance("loglikelihood", {}, tuple(pair), 0) for pair in pairs]
    return [logprob for logprob, _ in peer.loglikelihood(requests, disable_tqdm=True)]


def generate(peer: HFLM, prompts: list[str], max_tokens: int, beams: int) -> list[list[int]]:
    inputs = peer.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(peer.device)
    settings = {"max_new_tokens": max_tokens, "num_beams": beams, "pad_token_id": peer.tokenizer.pad_token_id}
    with torch.inference_mode():
        return peer.model.generate(**inputs, do_sample=False, **settings)[:, inputs.input_ids.shape[1] :].tolist()


def main() -> None:
    peer = HFLM(sys.argv[1], dtype=sys.argv[2], device=sys.argv[3])
    for weight in peer.model.parameters():
        weight.data = weight.data.clone()  # out of the mapped file, whose pages the system may drop
    for line in sys.stdin:
        job, start = json.loads(line), time.perf_counter()
        answer = (loglikelihood if "pairs" in job else generate)(peer, **job)
        print(json.dumps([time.perf_counter() - start, answer]), flush=True)


if __name__ == "__main__":
    main()
