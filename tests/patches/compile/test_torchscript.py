"""Scripted code gets the same answers and dtypes as Python code."""

import io

import pytest
import torch
from torch import Tensor, nn

from support import laptop_environment, on_card, python

pytestmark = pytest.mark.filterwarnings("ignore:.*jit", "ignore:npu_compat")


def is_cuda(x):
    return x.is_cuda


def type_is_cuda(x):
    return x.device.type == "cuda"


def type_is_npu(x):
    return x.device.type == "npu"


def type_in_a_list(x):
    return x.device.type in ["cuda", "xpu"]


def name_starts_with_cuda(x):
    return str(x.device).startswith("cuda")


def equals_a_device(x):
    return x.device == torch.device("cuda:0")


def asks_through_a_helper(x):
    answer = False
    for _ in range(2):
        answer = is_cuda(x)
    return answer


QUESTIONS = [is_cuda, type_is_cuda, type_is_npu, type_in_a_list, name_starts_with_cuda, equals_a_device]


@pytest.mark.parametrize("function", [*QUESTIONS, asks_through_a_helper])
def test_a_question_has_the_answer_that_python_gets(function):
    scripted = torch.jit.script(function)
    for _ in range(3):  # The executor optimises the graph after its first runs.
        assert scripted(torch.ones(1, device="cuda")) is True
        assert scripted(torch.ones(1)) is False


@torch.jit.script
class Asker:
    def __init__(self, x: Tensor):
        self.x = x

    def ask(self):
        return self.x.is_cuda


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.place = torch.device("cuda:1")

    def forward(self, x):
        return Asker(x).ask(), is_cuda(x)

    @torch.jit.export
    def make(self, device: torch.device, name: str, maybe: torch.device | None):
        made = [torch.ones(1, device=place) for place in [self.place, device, torch.device(name)]]
        return made + [torch.ones(1, device=maybe)]  # noqa: RUF005


def test_modules_classes_and_loaded_files():
    scripted, file = torch.jit.script(Model()), io.BytesIO()
    torch.jit.save(scripted, file)
    for model in (scripted, torch.jit.load(io.BytesIO(file.getvalue()))):
        assert model(torch.ones(1, device="cuda")) == (True, True)
        assert model(torch.ones(1)) == (False, False)
        made = model.make(torch.device("cuda"), "cuda:1", torch.device("cuda:1"))
        on_card(*made)
        assert model.make(torch.device("cpu"), "cpu", None)[3].is_cpu
        assert [tensor.get_device() for tensor in made] == [1, 0, 1, 1]


def test_a_saved_graph_means_cuda_again_without_torch_npu(tmp_path):
    def card(x, device: torch.device):
        return x.is_cuda, torch.device("cuda:1") == device

    torch.jit.script(card).save(str(tmp_path / "card.pt"))
    source = "import torch; print(torch.jit.load('card.pt')(torch.ones(1), torch.device('cuda:1')))"
    printed = python(source, cwd=tmp_path, env=laptop_environment(TORCH_DEVICE_BACKEND_AUTOLOAD=0)).stdout
    assert printed == "(False, True)\n"


def by_to(x):
    return x.to(torch.float64) + 1e-12 - x


def by_method(x):
    return (x.double() + 1e-12 - x).tanh()


def by_factory(x):
    return torch.eye(2, dtype=torch.float64, device=x.device) @ torch.ones(2, 2, dtype=torch.float64, device=x.device)


def by_reduction(x):
    return x.sum(0, dtype=torch.float64).tanh()


def by_literal(x):
    return (x * 1j).tanh()


def by_fft(x):
    return torch.fft.fft(x).tanh()


def by_argument(x, dtype: torch.dtype = torch.float64):
    return x.to(dtype) + 1e-12 - x


@pytest.mark.parametrize("function", [by_to, by_method, by_factory, by_reduction, by_literal, by_fft, by_argument])
def test_the_first_rare_dtype_of_a_process_may_be_a_scripted_one(function):
    x = torch.tensor([[0.5, 0.25], [1.0, 2.0]])
    torch.testing.assert_close(torch.jit.script(function)(x.cuda()).cpu(), function(x), rtol=1e-3, atol=0)


def test_a_model_traced_on_the_cpu_keeps_float64_on_a_card():
    class Nudge(nn.Module):
        def forward(self, x):
            return by_method(x)

    x = torch.ones(2)
    torch.testing.assert_close(
        torch.jit.trace(nn.Sequential(Nudge()), x)(x.cuda()).cpu(), by_method(x), rtol=1e-3, atol=0
    )
