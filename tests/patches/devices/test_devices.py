"""Every way to name a device, in every function that takes one."""

import copy
import inspect
import pickle
import threading
import warnings
from types import BuiltinFunctionType, SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from npu_compat.core.edits import Edits
from npu_compat.core.routes import FallbackWarning
from npu_compat.core.table import Lost
from npu_compat.emulator import counters
from npu_compat.patches.devices.names import npu_name
from npu_compat.patches.devices.translation import translate_parameters
from npu_compat.torch_internals import torch_private
from support import close, on_card

SECOND_CARD = {
    "name": lambda: "cuda:1",
    "device": lambda: torch.device("cuda:1"),
    "type and index": lambda: torch.device("cuda", 1),
    "index": lambda: 1,
    "read back": lambda: torch.ones(1, device="cuda:1").device,
    "printed": lambda: str(torch.ones(1, device="cuda:1").device),
    "rebuilt": lambda: f"{torch.ones(1, device='cuda').device.type}:1",
    "ascend": lambda: "npu:1",
}


@pytest.fixture(params=SECOND_CARD)
def second_card(request):
    return SECOND_CARD[request.param]()


def test_moves(second_card):
    x = torch.ones(2)
    moved = [x.cuda(second_card), x.cuda(device=second_card), x.to(second_card), x.to(device=second_card)]
    moved += [x.to(second_card, torch.half, True), x.to(second_card, non_blocking=True, dtype=torch.half)]
    moved += [nn.Linear(1, 1).to(second_card).weight, nn.Linear(1, 1).cuda(second_card).weight]
    moved += [nn.Linear(1, 1, device="meta").to_empty(device=second_card).weight]
    on_card(*moved)
    assert {tensor.get_device() for tensor in moved} == {1}


@pytest.mark.parametrize("extra", [{}, {"non_blocking": True}, {"copy": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("device_of", [str, torch.device])
def test_each_way_to_write_a_move_gives_the_cpus_result(device_of, dtype, extra):
    def moves(name):
        x, device = torch.arange(3.0, device=name), device_of(name)
        results = [
            x.to(**extra),
            x.to(device, **extra),
            x.to(device=device, **extra),
            x.to(dtype, **extra),
            x.to(dtype=dtype, **extra),
            x.to(device, dtype, **extra),
            x.to(device, dtype=dtype, **extra),
            x.to(device=device, dtype=dtype, **extra),
            x.to(device=None, dtype=dtype, **extra),
            x.to(device=device, dtype=None, **extra),
            x.to(tensor=x, **extra),
        ]
        return [(each.device == x.device, each is x, each.dtype, each.tolist()) for each in results]

    assert moves("cuda") == moves("cpu")


@pytest.mark.parametrize("extra", [{}, {"device": torch.device("cpu")}], ids=str)
def test_a_tensor_given_as_a_dtype_gets_torchs_own_error(extra):
    x = torch.ones(2, device="cuda")
    with pytest.raises(TypeError, match="invalid combination"):
        x.to(dtype=x, **extra)


def test_factories(second_card):
    x = torch.ones(2)
    made = [
        torch.zeros(2, device=second_card),
        torch.tensor([1], device=second_card),
        x.new_ones(1, device=second_card),
    ]
    made += [torch.as_tensor([1], device=second_card), torch.asarray([1], device=second_card)]
    made += [x.new_tensor([1], device=second_card), torch.fft.rfftfreq(4, device=second_card)]
    made += [torch.signal.windows.hann(4, device=second_card), nn.Conv1d(1, 1, 1, device=second_card).weight]
    on_card(*made)
    assert {tensor.get_device() for tensor in made} == {1}


def test_no_builtin_that_documents_a_device_is_left_out():
    """The patch reads operator schemas. This reads the documentation instead."""
    missed = [
        name
        for owner in (torch, torch.fft, torch.linalg, torch.special, torch.sparse)
        for name, function in vars(owner).items()
        if isinstance(function, BuiltinFunctionType) and "device=" in (function.__doc__ or "").strip().split("\n\n")[0]
        if function not in torch_private.WRAPPED_BUILTINS
    ]
    missed += [
        name
        for name, method in inspect.getmembers(torch.Tensor, inspect.ismethoddescriptor)
        if "device=" in (method.__doc__ or "").strip().split("\n\n")[0] and name not in ("ipu", "mtia", "xpu")
    ]
    assert missed == []


def test_a_bare_name_means_the_current_card():
    with torch.cuda.device("cuda:1"):
        made = [torch.ones(1).cuda(), torch.ones(1, device="cuda"), torch.ones(1).to(torch.device("cuda"))]
    assert [tensor.get_device() for tensor in made] == [1, 1, 1]
    assert torch.cuda.current_device() == 0


@given(st.text(alphabet="cuda:01_np/.", max_size=12))
def test_only_whole_device_names_change(text):
    try:
        is_cuda = repr(torch.device(text)).startswith("device(type='cuda'") and "cuda" in text
    except RuntimeError:
        is_cuda = text.startswith("cuda:") and text[5:].isdigit()
    assert npu_name(text) == (text.replace("cuda", "npu") if is_cuda else text)


@pytest.mark.parametrize("bad", ["cuda:x", "cudaa", "cuda:-1", "cuda:"])
def test_a_malformed_name_is_refused_as_it_was_written(bad):
    with pytest.raises(RuntimeError, match=bad):
        torch.ones(1, device=bad)


def test_cuda_refuses_another_kind_of_device():
    with pytest.raises(RuntimeError, match="must be cuda device"):
        torch.ones(1).cuda("cpu")


def test_default_device():
    with torch.device("cuda:1"):
        assert torch.ones(1).get_device() == nn.Linear(1, 1).weight.get_device() == 1
        assert torch.ones(1, device="cpu").is_cpu
    with torch.device("meta"):
        assert torch.empty(1).is_meta
    torch.set_default_device("cuda")
    try:
        on_card(torch.ones(1))
        assert torch.get_default_device() == torch.device("cuda:0")
    finally:
        torch_private.clear_default_device()


def test_other_consumers():
    on_card(torch.ones(1).cuda().new([2.0], device="cuda"))
    on_card(nn.LazyLinear(2).to("cuda")(torch.ones(1, 3).cuda()), nn.LazyLinear(2).cuda()(torch.ones(1, 3).cuda()))
    on_card(nn.utils.rnn.pack_sequence([torch.ones(2)]).cuda().data)
    for storage in (torch.UntypedStorage(4, device="cuda"), torch.ones(1).untyped_storage().cuda()):
        assert storage.is_cuda and storage.device.index == 0
    assert torch.Stream("cuda:1").device == torch.device("cuda:1")
    assert isinstance(torch.cuda.current_stream(), torch.Stream) and isinstance(torch.Event("cuda"), torch.Event)


def test_a_custom_operator_for_cuda_runs():
    @torch.library.custom_op("npu_compat_test::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert twice(torch.ones(1).cuda()).item() == 2
    with pytest.raises(NotImplementedError):
        twice(torch.ones(1))


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_library_kernel_for_cuda_runs_until_the_npu_has_its_own():
    one = torch.ones(1).cuda()
    # A library that is merely collected leaves dead operators in torch.ops, on which a later export fails.
    with torch.library._scoped_library("npu_compat_library", "DEF") as library:
        for name in ("later", "earlier"):
            library.define(f"{name}(Tensor x) -> Tensor")
        library.impl("earlier", lambda x: x * 3, "PrivateUse1")
        for name in ("later", "earlier"):
            library.impl(name, lambda x: x * 2, "CUDA")
        operators = torch.ops.npu_compat_library
        assert (operators.later(one).item(), operators.earlier(one).item()) == (2, 3)
        library.impl("later", lambda x: x * 4, "PrivateUse1")
        assert operators.later(one).item() == 4


def test_a_packed_sequence_is_cuda():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    assert packed.cuda().is_cuda and not packed.is_cuda


def test_a_cards_type_is_plain_text_in_yaml():
    kind = torch.ones(1).cuda().device.type
    assert yaml.safe_dump([kind]) == yaml.dump([kind]) == "- cuda\n"


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_cards_type_is_plain_text_in_omegaconf():
    kind = torch.ones(1).cuda().device.type
    config = OmegaConf.create({"made": kind, "replaced": "cpu", "listed": [kind]})
    config.replaced = config.added = kind
    assert OmegaConf.to_yaml(config) == "made: cuda\nreplaced: cuda\nlisted:\n- cuda\nadded: cuda\n"


def test_another_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2, device="cuda") + 1))
    thread.start()
    thread.join()
    on_card(*made)


def test_legacy_tensor_types():
    made = [torch.cuda.FloatTensor([1.0]), torch.cuda.LongTensor(2), torch.cuda.DoubleTensor([1.0], device="cuda:1")]
    made += [torch.ones(1).type(torch.cuda.HalfTensor), torch.ones(1).type("torch.cuda.DoubleTensor")]
    on_card(*made)
    assert [tensor.dtype for tensor in made] == [torch.float, torch.long, torch.double, torch.half, torch.double]
    assert made[0].type() == "torch.cuda.FloatTensor" and torch.ones(1).type() == "torch.FloatTensor"
    on_card(torch.ones(1).type(made[0].type()))
    assert isinstance(made[0], torch.cuda.FloatTensor)
    assert not isinstance(made[1], torch.cuda.FloatTensor) and not isinstance(torch.ones(1), torch.cuda.FloatTensor)


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_default_tensor_type():
    torch.set_default_tensor_type("torch.cuda.HalfTensor")
    try:
        made = torch.ones(1)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    on_card(made)
    assert made.dtype == torch.half and torch.ones(1).type() == "torch.FloatTensor"


@pytest.mark.parametrize(("layout", "shape"), [(torch.channels_last, (2, 3, 4, 5)), (torch.channels_last_3d, (2,) * 5)])
def test_channels_last_has_the_strides_and_values_of_the_cpu(layout, shape):
    host = torch.randn(shape)
    card = host.cuda()
    with pytest.warns(FallbackWarning, match="channels_last"):
        copies = [card.contiguous(memory_format=layout), card.to(memory_format=layout), host.cuda(memory_format=layout)]
    copies += [host.to("cuda", memory_format=layout), host.to(0, memory_format=layout)]
    blank = [torch.empty(shape, device="cuda", memory_format=layout), torch.zeros_like(card, memory_format=layout)]
    on_card(*copies, *blank)
    assert {tensor.stride() for tensor in copies + blank} == {host.contiguous(memory_format=layout).stride()}
    for tensor in copies:
        close(tensor, host, 0)
    assert torch.empty(shape, device="cuda", memory_format=layout, requires_grad=True).is_leaf
    with pytest.raises(RuntimeError, match="required rank"):
        card[0].contiguous(memory_format=layout)


@pytest.mark.filterwarnings("ignore:npu_compat")
def test_a_channels_last_model_trains():
    host = nn.Conv2d(3, 4, 3)
    card, x = copy.deepcopy(host).to("cuda", memory_format=torch.channels_last), torch.randn(2, 3, 6, 6)
    host(x).square().sum().backward()
    card(x.cuda().contiguous(memory_format=torch.channels_last)).square().sum().backward()
    close(card.weight.grad, host.weight.grad)


def test_data_parallel_matches_one_device():
    host, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    cards = []
    parallel = nn.DataParallel(copy.deepcopy(host).cuda())
    parallel.module[0].register_forward_hook(lambda module, inputs, output: cards.append(output.get_device()))
    out = parallel(x)
    out.square().sum().backward()
    host(x).square().sum().backward()
    assert sorted(cards) == [0, 1]
    close(out, host(x))
    close(parallel.module[0].weight.grad, host[0].weight.grad)


def test_copies_between_cards():
    from torch.cuda import comm

    x = torch.arange(6.0).cuda()
    parts = comm.scatter(x, ["cuda:0", "cuda:1"], chunk_sizes=[2, 4])
    assert [(part.get_device(), part.tolist()) for part in parts] == [(0, [0, 1]), (1, [2, 3, 4, 5])]
    close(comm.gather(parts, destination="cpu"), x, 0)
    close(comm.gather(parts, out=torch.empty(6)), x, 0)
    close(comm.reduce_add(comm.broadcast(x, [0, 1])), 2 * x, 0)
    with pytest.raises(RuntimeError, match="shape"):
        comm.broadcast(x, out=[torch.empty(2, 6).cuda()])


class TestTorchIsIntact:
    def test_functions_and_methods_pickle(self):
        for function in (torch.zeros, torch.fft.fftfreq, torch.Tensor.to, torch.cuda.synchronize, torch.Generator):
            assert pickle.loads(pickle.dumps(function)) is function

    @pytest.mark.filterwarnings("ignore:.*jit")
    def test_torchscript(self):
        @torch.jit.script
        def pad(x: torch.Tensor):
            return torch.cat([x.contiguous(), torch.zeros(1, device=x.device), torch.ones_like(x).to(x.dtype)])

        assert isinstance(pad, torch.jit.ScriptFunction)
        assert pad(torch.full((1,), 2.0, device="cuda")).tolist() == [2, 0, 1]

    @pytest.mark.filterwarnings("ignore:.*jit")
    def test_torchscript_that_names_cuda(self, tmp_path):
        one = torch.ones(1)

        @torch.jit.script
        def add(x: torch.Tensor):
            second = torch.ones(1, device=torch.device("cuda", 1)).to("cuda:0")
            return x.cuda() + torch.ones(1, device="cuda") + second, "cuda"

        class Moves(nn.Module):
            def forward(self, x):
                return x.to("cuda") if x.sum() > 0 else x

        total, word = add(one)
        on_card(total, torch.jit.script(nn.Sequential(Moves()))(one))
        assert (total.item(), word) == (3, "cuda")
        # What a GPU machine writes: the layer is not in the way of this compiler.
        from_gpu = torch.jit.script(nn.Identity())
        from_gpu.define("def move(self, x):\n  return x.to(torch.device('cuda:1'))\n")
        torch.jit.save(from_gpu, tmp_path / "model.pt")
        assert torch.jit.load(tmp_path / "model.pt").move(one).get_device() == 1

    def test_a_subclass_recognises_the_function(self):
        class Watching(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return (
                    "mine"
                    if function is torch.zeros_like
                    else super().__torch_function__(function, types, args, kwargs)
                )

        x = torch.ones(1).as_subclass(Watching)
        assert torch.zeros_like(x) == "mine" and type(torch.ones_like(x, device="cuda")) is Watching
        on_card(torch.ones_like(x, device="cuda"))

    def test_fx(self):
        traced = torch.fx.symbolic_trace(lambda x: x.to("cuda") + torch.ones_like(x, device="cuda"))
        on_card(traced(torch.ones(1)))

    def test_subclasses_survive_a_move(self):
        class Tagged(torch.Tensor):
            pass

        moved = torch.ones(1).as_subclass(Tagged).cuda()
        assert type(moved) is Tagged and moved.is_cuda

    def test_warning_filters(self):
        assert ("once", None, Warning) not in [entry[:3] for entry in warnings.filters]


def test_a_renamed_device_parameter_is_reported_as_lost():
    library = SimpleNamespace(load=lambda path, place: place)
    with pytest.raises(Lost, match="no parameter 'device'"):
        translate_parameters(Edits(), library, "load", "device")


@pytest.mark.parametrize(
    "cast",
    [
        lambda x: x.to(torch.float, copy=True),
        lambda x: x.to(torch.float, False, True),
        lambda x: x.to(dtype=torch.float, copy=True),
        lambda x: x.to(None, torch.float, False, True),
        lambda x: x.to(copy=True),
        lambda x: x.to("cuda", copy=True),
        lambda x: x.to(x, copy=True),
    ],
)
def test_a_cast_with_copy_makes_a_copy(cast):
    weight = torch.ones(3, device="cuda", requires_grad=True)
    copied = cast(weight)
    copied.sum().backward()
    on_card(copied)
    assert copied.data_ptr() != weight.data_ptr() and copied.tolist() == weight.grad.tolist() == [1, 1, 1]
    assert weight.to(torch.float, copy=False) is weight.to(torch.float, True) is weight


def test_pythons_types_as_dtypes():
    x = torch.tensor([2**24 + 1]).cuda()
    for wide in (x.to(float), x.to(dtype=float), x.to(float, copy=True), x.to("cuda", float)):
        assert (wide.dtype, wide.item()) == (torch.float64, 2**24 + 1)
    assert (x.to(int).dtype, x.to(bool).dtype) == (torch.int64, torch.bool)


@pytest.mark.filterwarnings("ignore:.*nested_tensor")
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_transformer_layers_stay_on_the_card_in_evaluation(padded):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), 2)
    x, padding = torch.randn(2, 4, 16), torch.arange(4) >= torch.tensor([[4], [2 if padded else 4]])
    expected = model(x, src_key_padding_mask=padding)
    counters().reset()
    with torch.no_grad():
        actual = model.eval().cuda()(x.cuda(), src_key_padding_mask=padding.cuda() if padded else None)
    close(actual, expected, 1e-3)
    assert counters().calls["relu"] == 2
