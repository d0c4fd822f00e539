from argparse import Namespace

import numpy as np
import pytest
import torch

from benchmarks.plain_simpl import PlainSimpl
from data.collate import batch_of
from data.store import Store
from data.synthetic import Synthetic
from evaluation.predictions import PredictionFile
from loader import Loader
from tests.golden import seeded_checkpoint
from tests.support import TINY, evaluate, loader_for, needs_cuda, read_json
from utils.devices import chosen_kernels
from utils.tensors import to_device


@pytest.mark.parametrize(
    ("data_ver", "head", "splits"),
    [("av1", "bezier", ["val"]), ("av1", "none", ["val"]), ("av2", "bezier", ["val", "test"])],
)
def test_predictions_match_the_authors_code(shared, real, tmp_path, data_ver, head, splits):
    folder = shared / "spec" / "golden"
    checkpoint = seeded_checkpoint(shared, f"{data_ver}_{head}", tmp_path / "seeded.tar")
    golden, checked = np.load(folder / f"{data_ver}_{head}.npz"), set()
    for split in splits:
        evaluate(
            tmp_path, "--model_path", checkpoint, "--features_dir", real / data_ver, "--mode", split, "--agents", "all"
        )
        file = PredictionFile(tmp_path / "predictions.parquet")
        for scene in file.scenes:
            ours = file.forecast(scene)
            assert len(ours.xy) == (golden[f"{scene}/tokens"][0] if data_ver == "av1" else len(golden[f"{scene}/xy"]))
            ours = ours.take(golden[f"{scene}/track_id"].tolist() if data_ver == "av2" else ours.track_ids[:1])
            assert np.abs(ours.xy - golden[f"{scene}/xy"]).max() < 5e-3
            assert np.abs(ours.prob - golden[f"{scene}/probability"]).max() < 1e-3
            checked.add(scene)
    assert checked == {key.split("/")[0] for key in golden}


def test_a_head_with_no_curve_is_known_from_its_shapes(features, tmp_path):
    net = loader_for("simpl", "av1", "net.param_out=none").get_model()
    torch.save({"epoch": 0, "state_dict": net.state_dict()}, tmp_path / "theirs.tar")
    flags = ["--adv_cfg_path", "config.simpl_av1_cfg", "--features_dir", features / "av1"]
    flags += ["--model_path", tmp_path / "theirs.tar", "--set", *TINY["simpl"]]
    assert evaluate(tmp_path, *flags) == evaluate(tmp_path, *flags, "net.param_out=none")


def test_loss_terms_match_the_authors_code(shared, real, tmp_path):
    loader = loader_for("simpl", "av2")
    loader.args.set = []
    loader = Loader(loader.args, "cpu", verbose=False)
    loader.set_resmue(seeded_checkpoint(shared, "av2_bezier", tmp_path / "seeded.tar"))
    net, loss_fn, store = loader.get_model().eval(), loader.get_loss_fn(), Store(real / "av2" / "val")
    for scene, expected in read_json(shared / "spec" / "golden" / "av2_bezier_loss.json").items():
        batch = batch_of([store.find(scene)])
        with torch.no_grad():
            terms = loss_fn(net(net.pre_process(batch)), batch)
        assert {name: value.item() for name, value in terms.items()} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("data_ver", "settings"),
    [
        ("av1", ["net.chunk_pairs=300"]),
        ("av2", ["net.chunk_pairs=0", "net.param_out=monomial"]),
        ("av2", ["net.recompute=true", "net.param_out=none"]),
        ("av1", ["net.update_edge=false", "net.norm=BN"]),
    ],
)
@chosen_kernels()
def test_outputs_and_gradients_equal_the_plain_versions(data_ver, settings, device):
    loader = loader_for("simpl", data_ver, "net.dropout=0", *settings)
    fast, plain = loader.get_model().to(device), PlainSimpl(loader.config["net"], device).to(device)
    plain.load_state_dict(fast.state_dict())
    batch = to_device(batch_of([Synthetic(3, data_ver=data_ver).read(item) for item in "147"]), device)
    results = []
    for net in (fast, plain):
        out = net(net.pre_process(batch))
        loader.get_loss_fn()(out, batch)["loss"].backward()
        results.append([out["xy"], out["prob"], *(parameter.grad for parameter in net.parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
@pytest.mark.parametrize("curve", ["bezier", "monomial"])
def test_a_checkpoint_from_its_authors_code_is_read_with_the_curve_that_continues_a_drive(tmp_path, data_ver, curve):
    net = loader_for("simpl", data_ver, f"net.param_out={curve}").get_model()
    straight = torch.zeros(net.pred_len, 2)
    straight[:, 0] = 0.9 * torch.arange(1, net.pred_len + 1)  # 9 m/s
    with torch.no_grad():
        net.pred_net.reg[-1].bias.copy_((torch.linalg.pinv(net.pred_net.points) @ straight).flatten())
    torch.save({"epoch": 1, "state_dict": net.state_dict()}, tmp_path / "theirs.tar")
    other = "bezier" if curve == "monomial" else "monomial"
    for settings, expected in (([], curve), ([f"net.param_out={other}"], other)):
        loader = Loader(Namespace(set=[*TINY["simpl"], *settings]), "cpu", verbose=False)
        loader.set_resume(tmp_path / "theirs.tar")
        assert loader.get_model().settings.param_out == expected
