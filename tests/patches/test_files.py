"""``torch.load`` and safetensors."""

import io
import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model

from support import close, on_card

VALUES = torch.arange(3.0)


def written_on(tag, **options):
    """The bytes that torch.save writes for a tensor on that device."""
    file, tagger = io.BytesIO(), (-1, lambda storage: tag, lambda storage, location: None)
    torch.serialization._package_registry.insert(0, tagger)
    try:
        torch.save(VALUES, file, **options)
    finally:
        torch.serialization._package_registry.remove(tagger)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("tag", ["cuda:0", "npu:0"])
@pytest.mark.parametrize(
    ("place", "card"),
    [
        (None, 0),
        ("cuda", 0),
        ("cpu", -1),
        (torch.device("cuda:1"), 1),
        ({"cuda:0": "cuda:1"}, 1),
        ({"npu:0": "cpu"}, -1),
        (lambda storage, tag: storage.cuda(1) if tag.startswith("cuda") else storage, 1),
    ],
)
def test_map_location(tag, place, card):
    loaded = torch.load(written_on(tag), map_location=place)
    assert loaded.get_device() == card
    close(loaded, VALUES, 0)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(("place", "card"), [(None, 1), ("cuda:0", 0)])
def test_the_older_file_format(place, card, weights_only):
    file = written_on("cuda:1", _use_new_zipfile_serialization=False)
    loaded = torch.load(file, map_location=place, weights_only=weights_only)
    assert loaded.get_device() == card
    close(loaded, VALUES, 0)


def test_pickled_tensors():
    copied = pickle.loads(pickle.dumps(VALUES.cuda()))
    on_card(copied)
    close(copied, VALUES, 0)


def test_a_card_that_is_not_there_is_named():
    with pytest.raises((RuntimeError, pickle.UnpicklingError), match=r"device 7.*map_location"):
        torch.load(written_on("cuda:7"))


def test_a_path_that_says_cuda_is_left_alone(tmp_path):
    for name in ("cuda", "npu"):
        torch.save(torch.tensor(len(name)), tmp_path / name)
    assert torch.load(str(tmp_path / "cuda")) == 4


@pytest.mark.parametrize(("place", "card"), [("cuda", 0), ("cuda:1", 1), (1, 1), ("cpu", -1)])
def test_safetensors(tmp_path, place, card):
    path = tmp_path / "cuda.safetensors"
    save_file({"w": VALUES.cuda()}, path)
    with safe_open(path, framework="pt", device=place) as file:
        assert isinstance(file, safe_open)
        loaded = [file.get_tensor("w"), file.get_slice("w")[:], load_file(path, device=place)["w"]]
    for tensor in loaded:
        assert tensor.get_device() == card
        close(tensor, VALUES, 0)


def test_safetensors_models(tmp_path):
    saved, loaded = torch.nn.Linear(2, 2).cuda(), torch.nn.Linear(2, 2).cuda()
    save_model(saved, str(tmp_path / "model"))
    load_model(loaded, tmp_path / "model", device="cuda")
    close(loaded.weight, saved.weight, 0)
