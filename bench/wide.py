#!/usr/bin/env python3
"""Build a second set of models, unlike those of zoo.py, to show that speed comes from structure and not from tuning.

    wide.py [NAME ...] [--dir DIR] [--batch N]
    race.py --dir DIR

The weights are seeded and random, so nothing is downloaded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import zoo
from zoo import Case, Feeds, Job


def module(make: Callable[[], Any], *shape: int, call: Callable[..., Any] | None = None) -> Case:
    def build(job: Job) -> Feeds:
        import torch

        torch.manual_seed(0)
        model = make()
        zoo.settle_batch_norms(model, (2, *shape), call)
        return zoo.export(job, model.eval(), {"x": job.normal(*shape)}, call)

    return build


def vision(path: str, *shape: int, call: Callable[..., Any] | None = None, **options: Any) -> Case:
    def make() -> Any:
        import torchvision

        return torchvision.models.get_model(path, **options)

    return module(make, *shape, call=call)


def transformer(config: str, feeds: Callable[[Job], Feeds], **sizes: Any) -> Case:
    case = zoo.hub_model("", config, feeds, **sizes)

    def build(job: Job) -> Feeds:
        job.random = True
        return case(job)

    return build


def unet() -> Any:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> nn.Module:
        first, second = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
        return nn.Sequential(first, nn.BatchNorm2d(outputs), nn.ReLU(), second, nn.BatchNorm2d(outputs), nn.ReLU())

    class Level(nn.Module):
        def __init__(self, inputs: int, width: int) -> None:
            super().__init__()
            self.down, self.up = block(inputs, width), block(2 * width, width)
            self.below = Level(width, 2 * width) if width < 128 else block(width, 2 * width)
            self.grow = nn.ConvTranspose2d(2 * width, width, 2, stride=2)

        def forward(self, x: torch.Tensor) -> Any:
            x = self.down(x)
            return self.up(torch.cat([x, self.grow(self.below(nn.functional.max_pool2d(x, 2)))], 1))

    return nn.Sequential(Level(3, 32), nn.Conv2d(32, 2, 1))


def upscaler() -> Any:
    from torch import nn

    body = [layer for _ in range(6) for layer in (nn.Conv2d(48, 48, 3, padding=1), nn.PReLU(48))]
    return nn.Sequential(nn.Conv2d(3, 48, 5, padding=2), *body, nn.Conv2d(48, 27, 3, padding=1), nn.PixelShuffle(3))


def styler() -> Any:
    from torch import nn

    def layer(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode="reflect")
        return nn.Sequential(conv, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    down = [layer(3, 16, 9), layer(16, 32, 3, 2), layer(32, 64, 3, 2), layer(64, 64, 3), nn.GroupNorm(8, 64)]
    up = [nn.Upsample(scale_factor=2), layer(64, 32, 3), nn.Upsample(scale_factor=2), layer(32, 16, 3)]
    return nn.Sequential(*down, *up, nn.Conv2d(16, 3, 9, padding=4))


def lstm() -> Any:
    from torch import nn

    return nn.LSTM(80, 256, num_layers=2, bidirectional=True, batch_first=True)


def detector_heads(model: Any, image: Any) -> Any:
    return tuple(model.head(list(model.backbone(image).values())).values())


DEBERTA = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6, "intermediate_size": 1536}
DEBERTA |= {"vocab_size": 20000, "relative_attention": True, "position_buckets": 256}
CASES: dict[str, Case] = {
    "unet": module(unet, 3, 256, 256),
    "upscaler": module(upscaler, 3, 128, 128),
    "styler": module(styler, 3, 256, 256),
    "lstm": module(lstm, 100, 80, call=lambda model, x: model(x)[0]),
    "ssdlite": vision("ssdlite320_mobilenet_v3_large", 3, 320, 320, call=detector_heads, weights_backbone=None),
    "lraspp": vision("lraspp_mobilenet_v3_large", 3, 384, 384, call=lambda m, x: m(x)["out"], weights_backbone=None),
    "r3d_18": vision("r3d_18", 3, 8, 64, 64),
    "densenet121": vision("densenet121", 3, 224, 224),
    "shufflenet": vision("shufflenet_v2_x1_0", 3, 224, 224),
    "regnet": vision("regnet_y_800mf", 3, 224, 224),
    "convnext": zoo.timm_model("convnext_nano", pretrained=False),
    "mobilevit": zoo.timm_model("mobilevit_xs", size=256, pretrained=False),
    "swin": zoo.timm_model("swin_tiny_patch4_window7_224", pretrained=False),
    "wav2vec2": transformer("Wav2Vec2Config", lambda job: {"input_values": job.normal(32000)}, num_hidden_layers=2),
    "gpt2": transformer("GPT2Config", lambda job: job.tokens(256), n_layer=3, use_cache=False),
    "deberta": transformer("DebertaV2Config", lambda job: job.tokens(64), pos_att_type=["p2c", "c2p"], **DEBERTA),
}

if __name__ == "__main__":
    zoo.main(CASES, zoo.ZOO.with_name("corten-wide"))
