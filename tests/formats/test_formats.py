"""Files as each format's first release wrote them, from synthetic scenes. They are never regenerated."""

from pathlib import Path

import pytest
import torch

import train
from tests.support import evaluate, read_json

V1 = Path(__file__).with_name("v1")


@pytest.mark.parametrize("source", [("--model_path", V1 / "last.tar"), ("--predictions", V1 / "predictions.parquet")])
def test_version_1_scores_as_it_did(tmp_path, source):
    assert evaluate(tmp_path, *source, "--features_dir", V1) == pytest.approx(read_json(V1 / "metrics.json"), abs=1e-3)


def test_version_1_resumes(tmp_path):
    flags = ["--resume", "--model_path", V1 / "last.tar", "--features_dir", V1, "--output_dir", tmp_path]
    train.main([*map(str, flags), "--train_epochs", "2", "--device", "cpu"])
    assert [row["epoch"] for row in torch.load(tmp_path / "last.tar")["history"]] == [1, 2]
