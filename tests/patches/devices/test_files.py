"""``torch.load`` and safetensors."""

import collections
import copy
import io
import pickle
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from torch_npu.utils.storage import _rebuild_npu_tensor

from support import close, laptop_environment, on_card, python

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


def test_what_a_job_saves_opens_in_plain_torch(tmp_path):
    from transformers import TrainingArguments

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 2).cuda()).sum().backward()
    optimizer.step()
    card = VALUES.to("cuda:1")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "views": [card, card[1:]]}
    torch.save({**state, "devices": [card.device, torch.device("npu")], "name": str(card.device)}, tmp_path / "run.pt")
    torch.save([model, TrainingArguments(tmp_path / "out", report_to=[])], tmp_path / "objects.pt")
    (tmp_path / "device.pkl").write_bytes(pickle.dumps(card.device))
    source = f"""
        import pickle, sys, torch
        run = torch.load("run.pt", map_location="cpu", weights_only=True)
        assert run["model"]["0.weight"].tolist() == {model[0].weight.tolist()} and run["optimizer"]["state"]
        assert [*map(str, run["devices"]), run["name"]] == ["cuda:1", "cuda", "cuda:1"]
        whole, part = run["views"]
        assert part.tolist() == [1, 2] and part.data_ptr() == whole[1:].data_ptr()
        model, arguments = torch.load("objects.pt", map_location="cpu", weights_only=False)
        assert model(torch.ones(2, 2)).is_cpu and arguments.output_dir
        assert pickle.load(open("device.pkl", "rb")) == torch.device("cuda:1") and "torch_npu" not in sys.modules
    """
    python(source, cwd=tmp_path, env=laptop_environment())


def test_torchscript_made_on_the_cpu_opens_in_plain_torch(tmp_path):
    model = torch.nn.Linear(3, 1).cuda()
    expected = model(VALUES.cuda()).item()
    torch.jit.trace(model.cpu(), VALUES).save(tmp_path / "traced.pt")
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    source = "import torch; print(*(torch.jit.load(f)(torch.arange(3.0)).item() for f in ('traced.pt', 'scripted.pt')))"
    printed = python(source, cwd=tmp_path, env=laptop_environment()).stdout
    assert list(map(float, printed.split())) == pytest.approx([expected] * 2)


def test_files_that_name_the_npu_still_open():
    """The first release stored a device as "npu", and on older torch_npu each tensor as a call into that package."""

    class AsStored:
        def __init__(self, *call):
            self.__reduce_ex__ = lambda protocol: call

    tensor = VALUES._typed_storage(), 0, (3,), (1,), False, collections.OrderedDict(), 2
    file = io.BytesIO()
    torch.save([AsStored(torch.device, ("npu", 1)), AsStored(_rebuild_npu_tensor, tensor)], file)
    device, loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.ones(1, device=device).get_device() == 1
    on_card(loaded)
    close(loaded, VALUES, 0)


def test_a_file_that_names_torch_npus_format_loads_with_weights_only():
    class Stored:
        def __init__(self, *call):
            self.__reduce_ex__ = lambda protocol: call

    layout = Stored(sys.modules["torch_npu.npu._format"].Format, (2,))
    tensor = VALUES._typed_storage(), 0, (3,), (1,), False, collections.OrderedDict(), layout
    file = io.BytesIO()
    torch.save({"weight": Stored(_rebuild_npu_tensor, tensor)}, file)
    close(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"], VALUES, 0)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_stored_objects_work_on_the_card_again(duplicate):
    generator = torch.Generator("cuda").manual_seed(3)
    again, device = duplicate(generator), duplicate(VALUES.cuda().device)
    close(torch.rand(2, device=device, generator=again), torch.rand(2, device="cuda", generator=generator), 0)


def test_a_pickled_subclass_keeps_its_class():
    for tensor in (VALUES, VALUES.cuda()):
        copied = pickle.loads(pickle.dumps(tensor.as_subclass(Tagged)))
        assert (type(copied), copied.device, copied.tolist()) == (Tagged, tensor.device, [0, 1, 2])
