"""Fine-tune a language model on packed text: torchrun --nproc-per-node 2 examples/fine_tune.py notes/*.txt

A blank line ends a document. Documents are packed into sequences, in which none attends to another.
Run the same command again to go on from the last checkpoint, on any number of ranks.
"""

import argparse
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import surgery
from surgery.integrations import prepare


def packed(files, tokenizer, length):
    """Positions start again with each document, and transformers makes its mask from that."""
    documents = [text for file in files for text in re.split(r"\n\s*\n", file.read_text()) if text.strip()]
    encoded = [torch.tensor([*ids, tokenizer.eos_token_id]) for ids in tokenizer(documents).input_ids]
    tokens, positions = torch.cat(encoded), torch.cat([torch.arange(len(ids)) for ids in encoded])
    if len(tokens) < length:
        raise SystemExit(f"the files have {len(tokens)} tokens, which is less than --length")
    rows = []
    for start in range(0, len(tokens) - length + 1, length):
        ids, places = tokens[start : start + length], positions[start : start + length]
        # The rest of a document that began in the row before counts from 0 too.
        places = torch.minimum(places, torch.arange(length))
        rows.append({"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(places == 0, -100)})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--output", default="fine-tuned", type=Path)
    parser.add_argument("--length", default=2048, type=int, help="the tokens in a sequence")
    parser.add_argument("--batch", default=8, type=int, help="the sequences in a step, over all replicas")
    parser.add_argument("--replicas", default=1, type=int, help="the ranks of each share its sequences")
    parser.add_argument("--steps", default=100, type=int)
    parser.add_argument("--save-every", default=50, type=int)
    parser.add_argument("--learning-rate", default=5e-5, type=float)
    options = parser.parse_args()
    if options.batch % options.replicas:
        parser.error("--batch must be a multiple of --replicas")

    device = surgery.init()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    passes = [("data_parallel", {"batch": "local"}), "ulysses", "lazy_masks", "shard_weights"]
    surgery.apply_passes(model, passes, mesh={"data": options.replicas, "ulysses": -1})

    arguments = TrainingArguments(
        options.output,
        per_device_train_batch_size=1,  # for each replica
        gradient_accumulation_steps=options.batch // options.replicas,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        logging_steps=1,
        save_steps=options.save_every,
        save_total_limit=2,
        use_cpu=device.type == "cpu",
        bf16=device.type != "cpu",
    )
    rows = packed(options.files, tokenizer, options.length)
    trainer = prepare(Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer))
    trainer.train(resume_from_checkpoint=any(options.output.glob("checkpoint-*/trainer_state.json")))
    trainer.save_model()  # on every rank; from_pretrained reads the folder
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
