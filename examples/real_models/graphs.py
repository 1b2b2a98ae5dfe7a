"""A graph network on torch_geometric's batches tells sparse graphs from dense ones."""

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphConv, global_mean_pool
from torch_geometric.utils import erdos_renyi_graph

import torchfit


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = GraphConv(1, 16), nn.Linear(16, 2)

    def forward(self, graphs):
        return self.head(global_mean_pool(self.conv(graphs.x, graphs.edge_index).relu(), graphs.batch))


torchfit.set_random_seed(0)
graphs = [
    Data(torch.ones(10, 1), erdos_renyi_graph(10, 0.2 + 0.3 * label), y=label) for label in [0, 1] * 100
]

model = torchfit.Model(GraphClassifier())
model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"], learning_rate=0.02)
model.fit(DataLoader(graphs[:160], 16, shuffle=True), epochs=5, validation_data=DataLoader(graphs[160:], 16))
