"""Train a LoRA adapter for a language model on a text file, save it in small files, and load it back."""

import argparse
import random
from pathlib import Path

import peft
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

import torchfit

PRETRAINED = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path, help="a text file in UTF-8")
parser.add_argument("--model", help=f"a Hugging Face name or a folder; with a text, {PRETRAINED} by default")
parser.add_argument("--rank", type=int, default=8)
parser.add_argument("--block-size", type=int, default=128, help="tokens in each row")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--rounds", type=int, default=4, help="each ends with validation")
parser.add_argument("--steps-per-round", type=int, default=25)
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--output", type=Path, default="runs/lora")
args = parser.parse_args()
args.output.mkdir(parents=True, exist_ok=True)

if args.text is None and args.model is None:  # A tiny, untrained Llama that reads bytes needs no download.
    torchfit.set_random_seed(0)
    args.model = args.output / "stand-in-model"
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tiny = LlamaConfig(vocab_size=384, initializer_range=0.1, **sizes)
    AutoModelForCausalLM.from_config(tiny).save_pretrained(args.model)
    ByT5Tokenizer().save_pretrained(args.model)
if args.text is None:  # Weather reports stand in for your text.
    args.text, pick = args.output / "stand-in.txt", random.Random(0).choice
    places, skies = ["Oslo", "Lima", "Perth", "Quito"], ["rain", "fog", "sun", "snow"]
    args.text.write_text("".join(f"{pick(places)} has {pick(skies)} today.\n" for _ in range(400)))

args.model = str(args.model or PRETRAINED)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids[0]
if len(tokens) < 2 * args.block_size:
    parser.error(f"The text has {len(tokens)} tokens, which is less than two blocks. Lower --block-size.")
blocks = tokens.unfold(0, args.block_size, args.block_size)
# Neighbouring blocks are alike, so validation takes the end of the text. The labels need no shift.
train, validation = torchfit.split(
    {"input_ids": blocks, "labels": blocks}, fractions=(0.9, 0.1), shuffle=False
)


def build_model() -> torchfit.Model:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=args.rank, lora_alpha=2 * args.rank)
    model = torchfit.Model(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), config))
    model.compile(
        torchfit.optimizers.AdamW(args.learning_rate, weight_decay=0.01, global_clipnorm=1.0),
        metrics=["perplexity"],
        lr_schedule="linear",
        warmup=0.1,
    )
    return model


torchfit.set_random_seed(0)
model = build_model()
before = model.evaluate(validation, batch_size=args.batch_size, return_dict=True)
best = args.output / "best.pt"
history = model.fit(
    train,
    batch_size=args.batch_size,
    epochs=args.rounds,
    steps_per_epoch=args.steps_per_round,
    validation_data=validation,
    callbacks=[torchfit.callbacks.ModelCheckpoint(best, save_best_only=True, trainable_only=True)],
)
model.load_weights(best)
model.module.save_pretrained(args.output / "adapter")  # peft's own format, for any other program

del model  # A later program would begin here.
model = build_model()
model.load_weights(args.output / "adapter")
after = model.evaluate(validation, batch_size=args.batch_size, return_dict=True)
print(f"Validation perplexity: {before['perplexity']:.2f} before, {after['perplexity']:.2f} after.")
print(f"{best} takes {best.stat().st_size / 1e6:.1f} MB.")
