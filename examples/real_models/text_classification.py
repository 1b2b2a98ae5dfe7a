"""Fine-tune DistilBERT on a Hugging Face collator's batches. The model computes its own loss."""

from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import torchfit

NAME = "distilbert/distilbert-base-uncased"
OPINIONS = [
    ["dull", "a waste of time", "awful", "badly acted"],
    ["superb", "a real joy", "great", "well made"],
]

torchfit.set_random_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
collate = DataCollatorWithPadding(tokenizer)


def reviews(subject):
    return [
        {**tokenizer(f"The {subject} was {opinion}."), "label": label}
        for label, opinions in enumerate(OPINIONS)
        for opinion in opinions
    ]


train = DataLoader(reviews("film") + reviews("play"), batch_size=8, shuffle=True, collate_fn=collate)
test = DataLoader(reviews("show"), batch_size=8, collate_fn=collate)

model = torchfit.Model(AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2))
model.compile(optimizer="adamw", learning_rate=5e-5, metrics=["accuracy", "f1"])
model.fit(train, epochs=2, validation_data=test)
print(model.predict_proba(test).round(2))
