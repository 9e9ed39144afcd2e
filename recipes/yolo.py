"""Ultralytics trains and validates a YOLO from its configuration, on pictures of rectangles."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from ultralytics import YOLO

random = np.random.default_rng(0)
for kind in ("images", "labels"):
    Path("data", kind).mkdir(parents=True)
for number in range(4):
    pixels = random.integers(0, 128, (64, 64, 3), dtype=np.uint8)
    left = 8 + 4 * number
    pixels[16:48, left : left + 32] += 127
    Image.fromarray(pixels).save(f"data/images/{number}.png")
    Path(f"data/labels/{number}.txt").write_text(f"0 {(left + 16) / 64} .5 .5 .5", encoding="utf-8")
layout = {"path": str(Path("data").resolve()), "train": "images", "val": "images", "names": ["box"]}
Path("data.yaml").write_text(json.dumps(layout), encoding="utf-8")

torch.manual_seed(0)
model, seen = YOLO("yolov8n.yaml"), {"losses": []}


def record(trainer):
    items = trainer.loss_items
    seen["losses"] += [float(x) for x in (items.values() if isinstance(items, dict) else items)]
    seen["device"] = trainer.loss.device.type


model.add_callback("on_train_batch_end", record)
# Its check of mixed precision would download a model.
options = {"amp": False, "plots": False, "pretrained": False, "workers": 0, "optimizer": "SGD"}
model.train(data="data.yaml", epochs=2, imgsz=64, batch=4, mosaic=0, project="runs", **options)
(found,) = model.predict("data/images/0.png", imgsz=64, conf=1e-6)
print(json.dumps({**seen, "score": [found.boxes.conf.max().item()]}))
