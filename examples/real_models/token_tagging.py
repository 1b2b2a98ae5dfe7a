"""Tag the names in sentences with DistilBERT. Labels of -100 count in no loss or metric."""

from torch.utils.data import DataLoader
from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification

import torchfit

NAME = "distilbert/distilbert-base-uncased"
SENTENCES = ["{} sings", "we met {} at the station", "ask {} about it", "the prize went to {}"]

torchfit.set_random_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)


def tagged(sentence, person):
    words = sentence.format(person).split()
    row = tokenizer(words, is_split_into_words=True)
    return {**row, "labels": [-100 if at is None else int(words[at] == person) for at in row.word_ids()]}


def batches(*people):
    rows = [tagged(sentence, person) for person in people for sentence in SENTENCES]
    return DataLoader(rows, batch_size=8, collate_fn=DataCollatorForTokenClassification(tokenizer))


model = torchfit.Model(AutoModelForTokenClassification.from_pretrained(NAME, num_labels=2))
model.compile(optimizer="adamw", learning_rate=1e-4, metrics=["accuracy", "f1"])
model.fit(batches("Ada", "Omar", "Mei", "Tom"), epochs=3)
print(model.evaluate(batches("Grace", "Ivan"), return_dict=True))
