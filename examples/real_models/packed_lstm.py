"""An LSTM on packed sequences tells whether their sum is positive."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import torchfit


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 16), nn.Linear(16, 1)

    def forward(self, packed):
        _, (state, _) = self.lstm(packed)
        return self.head(state[-1])


def collate(sequences):
    return pack_sequence(sequences, enforce_sorted=False), torch.stack([one.sum() > 0 for one in sequences])


torchfit.set_random_seed(0)
sequences = [torch.randn(length, 1) for length in torch.randint(2, 12, (400,))]
train = DataLoader(sequences[:320], batch_size=32, shuffle=True, collate_fn=collate)
test = DataLoader(sequences[320:], batch_size=32, collate_fn=collate)

model = torchfit.Model(Reader())
model.compile(loss="binary_crossentropy", metrics=["accuracy"], learning_rate=0.02)
model.fit(train, epochs=4, validation_data=test)
