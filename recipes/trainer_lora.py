"""Transformers' Trainer with LoRA, bf16 and TF32 hints, resumed from its own checkpoint."""

import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

on_gpu = torch.cuda.is_available()
set_seed(0)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8, (16, 12))]


def trainer():
    set_seed(1)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    arguments = TrainingArguments(
        "out",
        max_steps=4,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        bf16=True,
        tf32=on_gpu or None,
        use_cpu=not on_gpu,
        save_steps=2,
        logging_steps=1,
        report_to=[],
    )
    return Trainer(get_peft_model(LlamaForCausalLM(config), lora), arguments, train_dataset=data)


def losses(done):
    return [entry["loss"] for entry in done.state.log_history if "loss" in entry]


whole, resumed = trainer(), trainer()
whole.train()
resumed.train(resume_from_checkpoint="out/checkpoint-2")
torch.testing.assert_close(losses(resumed), losses(whole), rtol=1e-3, atol=0)
print(json.dumps({"device": resumed.model.device.type, "losses": losses(resumed)}))
