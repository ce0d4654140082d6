"""Small custom methods that exercise each hook of `Method`."""

import numpy as np
import torch.nn.functional as F
from torch import nn

from greyreid.core import ranks
from greyreid.core.config.schema import Config, Location, OptimizerConfig, Section
from greyreid.core.methods import Frozen, Method, Phase
from greyreid.core.methods.greyreid.network import StreamNetwork
from greyreid.kernels import batch_hard_triplet
from tests.support import NO_TEST_SPLIT, TINY


class Unlabelled(Method):
    needs_identities = False

    def __init__(self, config, train, device, fresh):
        super().__init__(config, train, device, fresh)
        self.network = self.build(StreamNetwork)
        self.phases = [Phase("triplet", {"network": self.network}, self.losses)]

    def embed_batch(self, batch):
        branches = self.network.apply_heads_globally(
            self.network.compute_poolable_maps(batch.views)
        )
        return F.normalize(branches["rgb"][1])

    def losses(self, batch):
        return {"triplet": batch_hard_triplet(self.embed_batch(batch), batch.labels["identity"])}


class Reclustering(Unlabelled):
    """Every third step, it clusters the images with the current model, and excludes one cluster."""

    steps_per_round = 3

    def start_round(self, step, embed):
        order = embed(self.train.paths)[:, step].argsort()
        return {"identity": order.argsort() // 16 - 1, "start_step": step}

    def plan(self, step):
        assert self.round["start_step"] == step - step % 3
        spec = super().plan(step)
        rows = [list(self.train.paths).index(path) for path in spec.paths]
        assert np.array_equal(spec.labels["identity"], self.round["identity"][rows])
        return spec


class StudentSection(Section):
    teacher: Location | None = None
    weight: float = 1


class StudentConfig(Config):
    model_keys = (*Config.model_keys, "student.teacher")
    student: StudentSection = StudentSection()


class Student(Unlabelled):
    settings = StudentConfig

    def __init__(self, config, train, device, fresh):
        super().__init__(config, train, device, fresh)
        self.teacher = Frozen(config.student.teacher, device)

    def losses(self, batch):
        student, teacher = self.embed_batch(batch), ranks.gather(self.teacher.describe(batch))
        loss = F.mse_loss(student @ student.T, teacher @ teacher.T)
        return {"similarity": self.config.student.weight * loss}


class Staged(Unlabelled):
    """Three phases with different optimisers, over 12 steps.

    `probe` trains a classifier in steps 0 to 4. `finetune` trains the network from step 3, and the
    classifier too unless `options.disjoint` is set. `camera` runs on every second step of 3 to 10.
    """

    replayable = True

    def __init__(self, config, train, device, fresh):
        super().__init__(config, train, device, fresh)
        embedding_dim = self.network.widths["rgb"]
        self.identity_head = nn.Linear(embedding_dim, self.identity_count)
        self.camera_head = nn.Linear(embedding_dim, len(self.camera_names))
        finetuned = {"network": self.network}
        if not config.options.get("disjoint"):
            finetuned["identity_head"] = self.identity_head
        self.phases = [
            Phase(
                "probe",
                {"identity_head": self.identity_head},
                self.compute_probe_losses,
                optimizer={"name": "adamw", "lr": 1e-2, "schedule": "linear"},
                steps=range(5),
            ),
            Phase(
                "finetune",
                finetuned,
                self.compute_finetune_losses,
                optimizer={"warmup": 1 / 3, "schedule": "cosine"},
                steps=range(3, 1000),
            ),
            Phase(
                "camera",
                {"camera_head": self.camera_head},
                self.compute_camera_losses,
                every=2,
                optimizer=OptimizerConfig(name="adamw", lr=3e-3, milestones=[0.5], weight_decay=0),
                steps=range(3, 11),
            ),
        ]

    def compute_probe_losses(self, batch):
        logits = self.identity_head(self.embed_batch(batch))
        return {"probe": F.cross_entropy(logits, batch.labels["identity"])}

    def compute_finetune_losses(self, batch):
        return {"finetune": self.compute_probe_losses(batch)["probe"]}

    def compute_camera_losses(self, batch):
        logits = self.camera_head(ranks.share(self.embed_batch(batch)))
        return {"camera": F.cross_entropy(logits, batch.cameras)}


# SiLU has a continuous gradient, so rounding differences stay small over the 12 steps.
STAGED = [
    *TINY,
    *(f"method={__name__}:Staged", "train.steps=12", "optimizer.lr=1e-3", NO_TEST_SPLIT),
    *("model.backbone=test_efficientnet", "model.streams=[rgb]", "model.widths=[16]"),
]
