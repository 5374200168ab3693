"""Generates text with DistilGPT2, with its norms and residual adds in norm-mlir's kernels.

python examples/generate.py "The sky is blue because"
"""

import sys
from collections import Counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import norm_mlir.torch  # Only a source tree that is not installed needs this for the backend's name.

NAME = "distilbert/distilgpt2"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).to(device)

model.forward = torch.compile(model.forward, backend="norm")

prompt = tokenizer(" ".join(sys.argv[1:]) or "The sky is blue because", return_tensors="pt").to(device)
with norm_mlir.record_launches() as launches:
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)

print(tokenizer.decode(tokens[0], skip_special_tokens=True))
for (kernel, target), count in Counter((launch.kernel, launch.target) for launch in launches).items():
    print(f"{count} launches of {kernel} on {target}")
