"""Distillation: image mixing, the teacher ensemble, the losses and the feature cache."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from greyreid.cluster import train
from greyreid.core import UserError, evaluate, load_model
from greyreid.core.config.loading import load_recipe
from greyreid.core.config.schema import BatchConfig
from greyreid.core.data.readers import read_data
from greyreid.core.methods.batches import load_batches
from greyreid.core.methods.distill import method as distill_method
from greyreid.core.methods.distill.mixing import mix_images, sample_mixing
from greyreid.core.methods.distill.settings import DistillSection
from tests.support import (
    NO_TEST_SPLIT,
    TINY_NARROW,
    TINY_STUDENT,
    TINY_VIT,
    assert_same_weights,
    read_metric,
)

pytestmark = pytest.mark.usefixtures("without_openvino")


@pytest.fixture(scope="module")
def teacher_run(synthetic_dataset, tmp_path_factory):
    """A model with 256 features, whose principal axes are cheap to compute."""
    run_directory = tmp_path_factory.mktemp("teacher")
    train("greyreid-small", synthetic_dataset, run_directory, [*TINY_NARROW, "train.steps=20"])
    return run_directory


def build_method(data, *settings):
    config = load_recipe("distill", [*TINY_STUDENT, "data.decoder=pillow", *settings])
    return distill_method.Distill(config, read_data(data).train, torch.device("cpu"), fresh=True)


def test_mixing_follows_its_probabilities_and_splices_the_lower_body():
    config = DistillSection(splice=0.5, blend=0.4, recolor=0.6)
    parameters = sample_mixing(
        np.random.default_rng(0), BatchConfig(identities=2000, instances=2), 20, config
    )
    black, white = torch.zeros(4000, 20, 1, 3).byte(), torch.full((4000, 20, 1, 3), 255).byte()
    tensors = {name: torch.from_numpy(values) for name, values in parameters.items()}
    rows = mix_images(black, white, **tensors)[..., 0, 0]
    splice_mask = (rows[:, :8] == 0).all(1) & (rows[:, 12:] == 255).all(1)
    assert torch.equal(rows[::2], rows[1::2])
    assert (rows[~splice_mask] == rows[~splice_mask, :1]).all()
    assert splice_mask.float().mean() == pytest.approx(0.5, abs=0.04)
    assert (rows[~splice_mask, 0] > 0).float().mean() == pytest.approx(0.4, abs=0.04)
    channel_indices = torch.tensor([0, 1, 2]).byte().expand_as(black)
    assert np.array_equal(
        mix_images(channel_indices, channel_indices, **tensors)[:, 0, 0],
        parameters["channel_order"],
    )
    assert (parameters["channel_order"] != [0, 1, 2]).any(1).mean() == pytest.approx(0.5, abs=0.04)


def test_losses_match_their_definitions(synthetic_dataset, teacher_run):
    method = build_method(
        synthetic_dataset, f"distill.teacher={teacher_run}", "distill.temperature=0.5"
    )
    student_features, teacher_features = F.normalize(torch.randn(2, 6, 32), dim=2)
    divergences = []
    for i in range(6):
        p, q = (
            (x[torch.arange(6) != i] @ x[i] / 0.5).softmax(0)
            for x in (teacher_features, student_features)
        )
        divergences.append((p * (p / q).log()).sum())
    expected = {
        "feature": 10 * (1 - torch.cosine_similarity(student_features, teacher_features)).mean(),
        "similarity": torch.stack(divergences).mean(),
    }
    torch.testing.assert_close(method.losses_of(student_features, teacher_features), expected)


@pytest.mark.parametrize("embedding_dim", [128, 1024])
def test_ensemble_preserves_similarities_after_removing_the_mean(
    synthetic_dataset, teacher_run, embedding_dim
):
    teachers = f"distill.teacher=[{teacher_run},{teacher_run / 'model'}]"
    no_augmentation = ["distill.splice=0", "distill.blend=0", "distill.recolor=0"]
    no_augmentation += ["augment.flip=0", "augment.shift=0", "augment.jitter=0"]
    method = build_method(
        synthetic_dataset, teachers, f"model.widths=[{embedding_dim}]", *no_augmentation
    )
    teacher_features = method.teachers(
        method.mix_batch(next(load_batches(method, range(1))))
    ).numpy()
    teacher = load_model(teacher_run, flip=False)
    expected, mean_feature = (
        teacher.embed(method.plan(0).paths[:8]),
        teacher.embed(method.train.paths).mean(0),
    )
    expected -= np.outer(expected @ mean_feature, mean_feature) / (mean_feature @ mean_feature)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert teacher_features.shape == (8, embedding_dim)
    np.testing.assert_allclose(
        teacher_features @ teacher_features.T, expected @ expected.T, atol=1e-3
    )


def test_teachers_run_once_per_batch_with_a_bounded_cache(
    synthetic_dataset, teacher_run, monkeypatch
):
    monkeypatch.setattr(distill_method, "_MAX_CACHED_IMAGES", 24)  # three batches
    method = build_method(synthetic_dataset, f"distill.teacher={teacher_run}", "train.steps=12")
    calls = []
    method.teachers.register_forward_hook(lambda *_: calls.append(1))
    for batch in load_batches(method, range(12)):
        method.losses(batch)
    assert [method.locate_batch(step)[0] for step in range(12)] == [0, 1, 2] * 2 + [3, 4, 5] * 2
    assert (len(calls), len(method._feature_cache)) == (6, 3)


@pytest.mark.slow
def test_student_of_two_teachers_learns_from_unlabelled_crops(
    synthetic_dataset, teacher_run, tmp_path
):
    train(
        "greyreid",
        synthetic_dataset,
        tmp_path / "vit",
        [*TINY_VIT, "data.size=[96,48]", NO_TEST_SPLIT],
    )
    (crops := tmp_path / "crops").mkdir()
    for index, path in enumerate(sorted(synthetic_dataset.glob("bounding_box_train/*"))):
        shutil.copy(path, crops / f"crop-{index}.jpg")
    teachers = f"distill.teacher=[{teacher_run},{tmp_path / 'vit'}]"
    settings = [*TINY_STUDENT, teachers, "batch.identities=16", "train.steps=60"]
    settings.append("optimizer.lr=2e-3")  # these weights are random
    assert train("distill", crops, tmp_path / "run", settings) is None
    distances = read_metric(tmp_path / "run", "feature")
    assert np.mean(distances[-5:]) < 0.7 * distances[0]
    student = load_model(tmp_path / "run")
    assert set(student.provenance.training) >= set(load_model(teacher_run).provenance.training)
    assert student.embedding_dim == 32 and evaluate(student, synthetic_dataset)["queries"] == 24
    paths = sorted(synthetic_dataset.glob("query/*"))
    student_features, *member_features = (
        load_model(tmp_path / m).embed(paths) for m in ("run", "vit", teacher_run)
    )
    pairs = np.triu_indices(len(paths), 1)
    teacher_features = sum(x @ x.T for x in member_features)
    assert (
        np.corrcoef((student_features @ student_features.T)[pairs], teacher_features[pairs])[0, 1]
        > 0.5
    )


@pytest.mark.slow
def test_resume_is_exact_and_requires_the_same_teachers(
    synthetic_dataset, teacher_run, tmp_path, cli, stop_after
):
    def make_command(name, teacher=teacher_run):
        settings = [*TINY_STUDENT, "train.steps=6", f"distill.teacher={teacher}", NO_TEST_SPLIT]
        return [
            "train",
            "distill",
            "--data",
            synthetic_dataset,
            "--out",
            tmp_path / name,
            *settings,
        ]

    cli(*make_command("reference"))
    stop_after(4)
    cli(*make_command("resumed"), code=75)
    assert "distill.teacher" in cli(*make_command("resumed", tmp_path / "reference"), code=2)
    assert "distill.teacher: was 1, is 2" in cli(
        *make_command("resumed", [str(teacher_run)] * 2), code=2
    )
    cli(*make_command("resumed", shutil.copytree(teacher_run, tmp_path / "moved")))
    assert_same_weights(tmp_path / "reference", tmp_path / "resumed")


def test_missing_teacher_is_named(synthetic_dataset, tmp_path):
    with pytest.raises(UserError, match=r"set distill\.teacher"):
        train("distill", synthetic_dataset, tmp_path / "run", TINY_STUDENT)
    with pytest.raises(UserError, match="nowhere is not a model"):
        train(
            "distill",
            synthetic_dataset,
            tmp_path / "run",
            [*TINY_STUDENT, "distill.teacher=nowhere"],
        )
