#!/usr/bin/env python3
"""Trains the example model on drawings that it generates, and writes model.onnx, labels.txt and star.png beside itself.

Takes about half a minute on one core. Needs torch, onnx, onnxscript and pillow.
"""

from __future__ import annotations

import math
import random
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw
from torch import nn

HERE = Path(__file__).parent
SIZE, PICTURES, HELD_OUT, EPOCHS, BATCH = 48, 12_000, 1_000, 6, 64
Outline = list[tuple[float, float]]


def spokes(count: int, *radii: float) -> Outline:
    """A polygon whose corners lie at equal angles, at each of `radii` in turn."""
    turns = [(2 * math.pi * corner / count, radii[corner % len(radii)]) for corner in range(count)]
    return [(radius * math.sin(angle), -radius * math.cos(angle)) for angle, radius in turns]


def cross(arm: float) -> Outline:
    quarter = [complex(-arm, -0.95), complex(arm, -0.95), complex(arm, -arm)]
    return [(point.real, point.imag) for turn in range(4) for point in (corner * 1j**turn for corner in quarter)]


SHAPES = {
    "circle": spokes(48, 1),
    "cross": cross(0.3),
    "square": spokes(4, 1),
    "star": spokes(10, 1, 0.42),
    "triangle": spokes(3, 1),
}


def draw(
    outline: Outline, size: int, place: complex, reach: complex, ink: str, paper: str, filled: bool
) -> Image.Image:
    """`place` is the centre, and `reach` the radius and rotation, both as fractions of the picture."""
    large = 3 * size  # drawn large and reduced, for smooth edges
    picture = Image.new("RGB", (large, large), paper)
    corners = [(place + reach * complex(*corner)) * large for corner in outline]
    points = [(corner.real, corner.imag) for corner in corners]
    if filled:
        ImageDraw.Draw(picture).polygon(points, ink)
    else:
        ImageDraw.Draw(picture).line(points + points[:2], ink, random.randint(large // 60, large // 20), "curve")
    return picture.reduce(3)


def random_drawing(outline: Outline) -> Image.Image:
    while True:
        ink, paper = random.randbytes(3), random.randbytes(3)
        if math.dist(ink, paper) > 100:
            break
    radius, angle = random.uniform(0.22, 0.48), random.uniform(0, 2 * math.pi)
    place = complex(random.uniform(radius, 1 - radius), random.uniform(radius, 1 - radius))
    reach = radius * complex(math.cos(angle), math.sin(angle))
    return draw(outline, SIZE, place, reach, f"#{ink.hex()}", f"#{paper.hex()}", filled=random.random() < 0.7)


def data_set(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    outlines, classes = list(SHAPES.values()), torch.arange(count) % len(SHAPES)
    pixels = np.stack([np.asarray(random_drawing(outlines[index])) for index in classes.tolist()])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, classes


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 12, 2), (12, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(SHAPES)))


def train(model: nn.Module) -> None:
    pictures, classes = data_set(PICTURES)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, EPOCHS * math.ceil(PICTURES / BATCH))
    for _ in range(EPOCHS):
        for batch in torch.randperm(PICTURES).split(BATCH):
            noisy = pictures[batch] + 0.05 * random.random() * torch.randn(3, SIZE, SIZE)
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(noisy), classes[batch]))
            optimizer.step()
            schedule.step()


def export(model: nn.Module, path: Path) -> None:
    example, batch = torch.zeros(2, 3, SIZE, SIZE), [{0: torch.export.Dim("batch")}]
    torch.onnx.export(
        model,
        (example,),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=batch,
        external_data=False,
    )
    # The exporter notes each node's source lines, with the paths of the machine that it ran on.
    exported = onnx.load(path)
    for part in (exported.graph, *exported.graph.node):
        del part.metadata_props[:]
    exported.metadata_props.add(key="Image.NominalPixelRange", value="Normalized_0_1")
    onnx.save(exported, path)


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = network()
    train(model)
    pictures, classes = data_set(HELD_OUT)
    with torch.no_grad():
        right = int((model.eval()(pictures).argmax(1) == classes).sum())
    print(f"right on {right} of {HELD_OUT} new drawings")

    export(model, HERE / "model.onnx")
    (HERE / "labels.txt").write_text("".join(f"{name}\n" for name in SHAPES))
    draw(SHAPES["star"], 192, 0.5 + 0.53j, 0.4 + 0.06j, "#b7410e", "#f2ede4", filled=True).save(HERE / "star.png")


if __name__ == "__main__":
    main()
