"""Application code is told "CUDA"; packages with an Ascend path are told the truth."""

import io
import json

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from npu_compat.core import callers


def asked_by(module, question):
    return eval(question, {"__name__": module, "torch": torch, "x": torch.ones(1, device="cuda:1")})


QUESTIONS = [
    ("torch.cuda.is_available()", True, False),
    ("torch.cuda.device_count()", 2, 0),
    ("torch.cuda.is_initialized()", True, False),
    ("torch.backends.cuda.is_built()", True, False),
    ("torch.distributed.is_nccl_available()", True, False),
    ("x.is_cuda", True, False),
    ("x.device.type[:]", "cuda", "npu"),
    ("torch.device('cuda').type[:]", "cuda", "npu"),
    ("f'{x.device}'", "cuda:1", "npu:1"),
    ("repr(x.device)", "device(type='cuda', index=1)", "device(type='npu', index=1)"),
    ("x.type()[:]", "torch.cuda.FloatTensor", "torch.npu.FloatTensor"),
    ("torch.accelerator.current_accelerator().type[:]", "cuda", "npu"),
]


@pytest.mark.parametrize(("question", "application", "native"), QUESTIONS)
def test_the_answer_depends_on_who_asks(question, application, native):
    for module in ("__main__", "lightning.fabric", "transformers_modules.remote", "timm", "ray_tools", None):
        assert asked_by(module, question) == application
    for module in ("torch._utils", "transformers.trainer", "accelerate", "deepspeed.runtime", "diffusers", "ray.air"):
        assert asked_by(module, question) == native


def test_users_can_edit_the_list(monkeypatch, request):
    # configure() also forgets the modules that patches have added, which later tests need.
    answers_before = dict(callers.IS_APPLICATION)
    request.addfinalizer(lambda: callers.IS_APPLICATION.update(answers_before))
    with monkeypatch.context() as patch:
        patch.setenv("NPU_COMPAT_NATIVE", "my_trainer, -peft")
        callers.configure()
        answers = asked_by("my_trainer.utils", "x.is_cuda"), asked_by("peft.utils", "x.is_cuda")
    callers.configure()
    assert answers == (False, True)
    assert (asked_by("my_trainer.utils", "x.is_cuda"), asked_by("peft.utils", "x.is_cuda")) == (True, False)


@pytest.mark.parametrize(("value", "cause"), [("-torch", "cannot remove torch"), ("flash-attn", "import names")])
def test_a_bad_list_is_refused(monkeypatch, value, cause):
    monkeypatch.setenv("NPU_COMPAT_NATIVE", value)
    with pytest.raises(ValueError, match=cause):
        callers.configure()


def test_tests_on_the_type_and_the_name():
    device = torch.ones(1, device="cuda:1").device
    assert device.type in ("cuda", "xpu") and device.type in {"cuda"} and {"cuda": 1}[device.type]
    assert [device.type != "cuda", device.type == "cpu"] == [False, False]
    assert str(device) == "cuda:1" and "cuda" in str(device) and str(device).split(":") == ["cuda", "1"]
    assert getattr(torch, device.type).current_device() == 0


def test_code_written_for_ascend_keeps_working():
    x = torch.ones(1).npu()
    assert x.is_npu and x.device.type == "npu" and x.device.type in ("npu",) and x.device.type.startswith("npu")
    assert "npu" in str(x.device) and str(x.device) == "npu:0" and str(x.device).startswith(("npu", "xpu"))


def test_other_devices_are_unchanged():
    for name in ("cpu", "meta", "xpu:1"):
        device = torch.device(name)
        assert (type(device.type), str(device), device.type) == (str, name, name.partition(":")[0])
    assert not torch.ones(1).is_cuda and torch.device("cpu") != "cpu"


devices = st.tuples(st.sampled_from(["cuda", "npu", "cpu", "meta"]), st.none() | st.integers(0, 127))


@given(devices, devices)
def test_equality_and_hashing(first, second):
    a, b = torch.device(*first), torch.device(*second)
    same = (first[0].replace("npu", "cuda"), first[1]) == (second[0].replace("npu", "cuda"), second[1])
    assert (a == b, a != b, b in {a}) == (same, not same, same)


def test_both_spellings_of_each_card_are_one_key():
    for index in (None, 0, 7, 127):
        assert len({torch.device("cuda", index), torch.device("npu", index)}) == 1


def test_answers_can_be_stored():
    device = torch.ones(1).cuda().device
    file = io.BytesIO()
    torch.save({"type": device.type, "name": str(device), "device": device}, file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (type(stored["type"]), stored["type"], stored["name"], stored["device"]) == (str, "cuda", "cuda:0", device)
    assert json.dumps(device.type) == '"cuda"' and yaml.safe_dump([str(device)]) == "- cuda:0\n"


def test_the_class_stays_itself_and_closed():
    assert torch.device is torch._C.device and isinstance(torch.ones(1).cuda().device, torch.device | None)
    with pytest.raises(TypeError, match="immutable"):
        torch.device.anything = 1


def test_a_name_does_not_depend_on_the_constants_near_the_question():
    device, prefix = torch.ones(1).cuda().device, "npu"
    assert (lambda: str(device).startswith(prefix))() and (lambda: str(device).startswith("npu"))()
    assert (lambda: str(device))() == "cuda:0" and json.dumps(str(device)) == '"cuda:0"'


def test_a_stored_name_works_in_compiled_code():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    def ones_on(name):
        return torch.ones(1, device=name) + torch.ones(1).to(name)

    devices = [torch.ones(1, device=f"cuda:{index}").device for index in (0, 1, 1)]
    assert [ones_on(str(device)).get_device() for device in devices] == [0, 1, 1] and len(graphs) == 2
    assert ones_on(devices[0].type).is_cuda
