"""A training step of torchvision's Mask R-CNN under autocast with a scaler, then detection."""

import json

import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
torch.manual_seed(0)
backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 4, 4), nn.ReLU())
backbone.out_channels = 8
# So few anchors that every one is sampled: a device's random numbers are not the CPU's.
model = MaskRCNN(
    backbone,
    min_size=64,
    max_size=64,
    rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
    box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
    box_head=TwoMLPHead(8 * 3 * 3, 32),
    box_predictor=FastRCNNPredictor(32, 2),
    mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
    mask_head=MaskRCNNHeads(8, [8], 1),
    mask_predictor=MaskRCNNPredictor(8, 8, 2),
).to(device)
images, masks = [torch.rand(3, 64, 64).to(device)], torch.zeros(1, 64, 64, dtype=torch.uint8)
masks[:, 20:44, 20:40] = 1
target = {"boxes": torch.tensor([[14.0, 15, 47, 49]]), "labels": torch.tensor([1]), "masks": masks}
targets = [{name: value.to(device) for name, value in target.items()}]
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cuda", init_scale=256, enabled=on_gpu)
losses = []
for _ in range(2):
    with torch.autocast("cuda", torch.float16, enabled=on_gpu):
        parts = model(images, targets)
    scaler.scale(sum(parts.values())).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    losses += [part.item() for part in parts.values()]

with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=on_gpu):
    (found,) = model.eval()(images)
score = [found["scores"].max().item()]
print(json.dumps({"device": found["masks"].device.type, "losses": losses, "score": score}))
