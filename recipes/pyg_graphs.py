"""PyG classifies batches of graphs, with convolution, attention and pooling."""

import json

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, SAGEConv, Sequential, global_max_pool

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
graphs = [
    Data(torch.randn(6, 4), torch.randint(6, (2, 14)), y=torch.tensor([n % 2])) for n in range(6)
]
layers = [
    (GCNConv(4, 8), "x, edges -> x"),
    torch.nn.Tanh(),
    (GATConv(8, 4, heads=2), "x, edges -> x"),
    (SAGEConv(8, 2), "x, edges -> x"),
    (global_max_pool, "x, batch -> x"),
]
model = Sequential("x, edges, batch", layers).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
losses = []
for _ in range(2):
    for batch in DataLoader(graphs, batch_size=3):
        batch = batch.to(device)
        loss = torch.nn.functional.cross_entropy(
            model(batch.x, batch.edge_index, batch.batch), batch.y
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
print(json.dumps({"device": loss.device.type, "losses": losses}))
