import pytest
import torch

from data.synthetic import Synthetic
from tests.support import predictor_for
from utils.devices import describe_device
from utils.distributed import join

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("asked", "use_cuda", "gpus", "warns"),
    [(None, True, 0, True), (None, False, 1, True), (None, False, 0, False), ("cpu", False, 1, False)],
)
def test_the_device_is_named_with_a_warning_if_a_gpu_was_expected(monkeypatch, asked, use_cuda, gpus, warns):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    text = describe_device(CPU, asked, use_cuda)
    assert text.startswith("device: cpu") and ("warning: PyTorch can use no GPU" in text) == warns


def tf32_switches():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


@pytest.fixture
def tf32_on():
    torch.set_float32_matmul_precision("high")
    yield
    assert tf32_switches() == (True, True)  # the program's own choice is back
    torch.set_float32_matmul_precision("highest")


def test_tf32_is_off_in_a_script(tf32_on):
    with join("cpu"):
        assert tf32_switches() == (False, False)


def test_tf32_is_off_while_a_predictor_works(tf32_on):
    predictor, seen = predictor_for("simpl", "av1"), []
    predictor.net.register_forward_pre_hook(lambda *_: seen.append(tf32_switches()))
    predictor(Synthetic(1).read("1"))
    assert seen == [(False, False)]
