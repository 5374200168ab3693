"""Generates text with SmolLM2, with its norms and residual adds in norm-mlir's kernels.

python examples/generate.py "Why is the sky blue?"
"""

import sys
from collections import Counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import norm_mlir.torch  # Only a source tree that is not installed needs this for the backend's name.

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)

model.forward = torch.compile(model.forward, backend="norm", dynamic=True)

chat = [{"role": "user", "content": " ".join(sys.argv[1:]) or "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
with norm_mlir.record_launches() as launches:
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)

print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
for (kernel, target), count in Counter((launch.kernel, launch.target) for launch in launches).items():
    print(f"{count} launches of {kernel} on {target}")
