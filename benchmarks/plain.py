"""Baselines: a conventional PyTorch loader and training loop, with fast-reid's settings."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.timing import DEVICE, ON_GPU
from greyreid.core.runtime.workers import get_local_cpu_count
from greyreid.kernels.normalize import IMAGENET_MEAN, IMAGENET_STD


class CropDataset(Dataset[tuple[Tensor, ...]]):
    """Maps an image's path to its RGB and grey tensors [3, H, W], by Pillow and torchvision."""

    def __init__(self, size: tuple[int, int], augment: bool) -> None:
        probability = 0.5 if augment else 0.0
        self.image_transform = transforms.Compose(
            [transforms.Resize(size), transforms.RandomHorizontalFlip(probability)]
        )
        self.tensor_transform = transforms.Compose(
            [
                transforms.ToTensor(),
                transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
                transforms.RandomErasing(probability),
            ]
        )

    def __getitem__(self, path: Any) -> tuple[Tensor, ...]:
        image = self.image_transform(Image.open(path).convert("RGB"))
        grey_image = image.convert("L").convert("RGB")
        return self.tensor_transform(image), self.tensor_transform(grey_image)


def load_views(
    batches: Iterable[Sequence[Any]],
    size: tuple[int, int],
    augment: bool,
) -> Iterator[list[Tensor]]:
    """Yield the views of each batch of paths. A GPU copy overlaps the previous batch's compute."""
    loader = DataLoader(
        CropDataset(size, augment),
        batch_sampler=map(list, batches),
        num_workers=min(16, get_local_cpu_count()),
        pin_memory=ON_GPU,
    )
    if not ON_GPU:
        yield from loader
        return
    copy_stream = torch.cuda.Stream()
    for views in loader:
        with torch.cuda.stream(copy_stream):
            device_views = [view.to(DEVICE, non_blocking=True) for view in views]
        torch.cuda.current_stream().wait_stream(copy_stream)
        for view in device_views:
            view.record_stream(torch.cuda.current_stream())
        yield device_views


def compute_triplet_loss(features: Tensor, labels: Tensor, margin: float = 0.3) -> Tensor:
    """Return the batch-hard triplet loss of `features` [N, D], from the full distance matrix."""
    distances, is_positive = torch.cdist(features, features), labels[:, None] == labels
    hardest_positive = (distances * is_positive).amax(1)
    hardest_negative = (distances + 1e9 * is_positive).amin(1)
    return F.relu(hardest_positive - hardest_negative + margin).mean()


class BaselineTrainer:
    """Uses fp16 autocast on a GPU, and reads the loss back at each step.

    With `tuned`, it uses bf16, channels-last tensors and `torch.compile`.
    """

    def __init__(self, network: Any, classifiers: nn.ModuleDict, lr: float, tuned: bool) -> None:
        self.network, self.classifiers, self.tuned = network, classifiers, tuned
        modules = nn.ModuleList([network, classifiers]).to(DEVICE)
        self.bodies = [backbone.body.forward_features for backbone in network.backbones]
        if tuned:
            modules.to(memory_format=torch.channels_last)
            self.bodies = [torch.compile(body) for body in self.bodies]
        self.optimizer = torch.optim.SGD(modules.parameters(), lr, momentum=0.9, weight_decay=5e-4)
        self.scaler = torch.GradScaler(enabled=ON_GPU and not tuned)
        torch.backends.cudnn.benchmark = True

    def run_step(self, views: list[Tensor], labels: Tensor) -> float:
        if self.tuned:
            views = [view.contiguous(memory_format=torch.channels_last) for view in views]
        with torch.autocast(DEVICE.type, torch.bfloat16 if self.tuned else torch.float16, ON_GPU):
            maps = [body(view) for body, view in zip(self.bodies, views, strict=True)]
            pooled = [x.mean((2, 3)) for x in maps]
            pooled.append(F.adaptive_avg_pool2d(maps[0] + maps[1], (2, 1))[..., 0].mT.flatten(1))
            features = {
                name: output for name, (_, output) in self.network.apply_heads(pooled).items()
            }
        features["global"] = torch.cat(list(features.values()), dim=1)
        branch_losses = [
            self.classifiers[name](x.float(), labels)
            + compute_triplet_loss(F.normalize(x.float()), labels)
            for name, x in features.items()
        ]
        loss = torch.stack(branch_losses).sum()
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.item()
