"""Fine-tune the pretrained distilgpt2 on a few sentences, on DirectML's kernels.

It needs `transformers`, and downloads 350 MB once.

python examples/finetune_distilgpt2.py                      emulated DirectML, on any machine
python examples/finetune_distilgpt2.py --backend directml   a real adapter
opshim audit examples/finetune_distilgpt2.py --emulate directml
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opshim

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "When a kernel is missing, the shim builds it from the kernels that exist.",
    "When a kernel is wrong, the shim computes the result on the processor.",
]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", help="a device of this machine (default: emulate DirectML)")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    device = opshim.device(args.backend) if args.backend else opshim.emulate("directml")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    # No dropout, so that the losses can be compared with those of `--backend cpu`.
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)

    with opshim.patch():
        model.to(device).train()
        batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for step in range(1, args.steps + 1):
            loss = model(**batch, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {step}: loss {loss.item():.4f}")

        prompt = tokenizer("When a kernel is missing,", return_tensors="pt").to(device)
        tokens = model.eval().generate(
            **prompt, max_new_tokens=11, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        print(tokenizer.decode(tokens[0].tolist()))


if __name__ == "__main__":
    main()
