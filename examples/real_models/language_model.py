"""Fine-tune DistilGPT-2. Each position is scored against the next token, and no logits are kept."""

import math

from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import torchfit

NAME = "distilbert/distilgpt2"

torchfit.set_random_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token


def forecasts(*places):
    rows = [
        tokenizer(f"Forecast for {place}: {sky}.") for place in places for sky in ("rain", "sun, then fog")
    ]
    return DataLoader(rows, batch_size=4, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))


model = torchfit.Model(AutoModelForCausalLM.from_pretrained(NAME))
model.compile(optimizer="adamw", learning_rate=1e-4, metrics=["accuracy"], global_clipnorm=1.0)
model.fit(forecasts("Oslo", "New York", "Lima", "Cape Town"), epochs=2)
loss, accuracy = model.evaluate(forecasts("Rome", "San Diego"))
print(f"Perplexity: {math.exp(loss):.1f}, next-token accuracy: {accuracy:.0%}")
