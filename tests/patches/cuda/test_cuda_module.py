"""``torch.cuda`` and its submodules."""

import importlib
import pkgutil
from types import ModuleType

import pytest
import torch

from npu_compat.core.routes import FallbackWarning
from npu_compat.patches.cuda import api
from support import REPOSITORY, close, on_card, python

ENTRIES = {(entry.module.__name__, entry.name): entry for entry in api.entries()}


def public_names():
    found = pkgutil.walk_packages(torch.cuda.__path__, "torch.cuda.")
    for module in map(importlib.import_module, ["torch.cuda", *(info.name for info in found if "._" not in info.name)]):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        for name in getattr(module, "__all__", None) or own:
            if name[0] != "_" and not isinstance(getattr(module, name), ModuleType):
                yield module, name


def test_every_public_name_is_mapped_a_documented_no_op_or_a_clear_error():
    manual, checked = (REPOSITORY / "docs/support.md").read_text(), 0
    # These only pass a device on to something translated, and have tests of their own.
    indirect = ("torch.cuda.comm", "torch.cuda.amp.autocast_mode", "torch.cuda.amp.grad_scaler")
    for module, name in public_names():
        if module.__name__ in indirect:
            continue
        entry, value = ENTRIES[module.__name__, name], getattr(module, name)
        checked += 1
        if entry.fate == "error":
            with pytest.raises(NotImplementedError, match=rf"{name} has no counterpart.*\. \w+"):
                value()
        elif entry.fate == "mapped":
            origin = (
                value.__code__.co_filename if hasattr(value, "__code__") else repr(type(value).__mro__) + repr(value)
            )
            assert "npu" in origin, f"{module.__name__}.{name} is still CUDA's"
        else:
            assert f"`{entry.key}`" in manual
    assert checked > 150


TAKE_A_DEVICE = [
    *("current_stream", "default_stream", "get_device_capability", "get_device_name", "get_device_properties"),
    *("get_rng_state", "max_memory_allocated", "max_memory_reserved", "mem_get_info", "memory_allocated"),
    *("memory_reserved", "memory_stats", "memory_summary", "reset_peak_memory_stats", "synchronize", "utilization"),
    *("reset_accumulated_memory_stats", "device_memory_used"),
]


@pytest.mark.parametrize("name", TAKE_A_DEVICE)
def test_each_function_takes_each_spelling(name):
    torch.ones(1, device="cuda:1")
    function = getattr(torch.cuda, name)
    results = [function(1), function("cuda:1"), function(device=torch.device("cuda:1")), function(device="cuda:1")]
    assert len({type(result) for result in results}) == 1
    if name != "get_rng_state":  # Like CUDA's, older releases read only the index.
        with pytest.raises((ValueError, RuntimeError)):
            function("meta")


def test_capability_passes_bf16_gates_and_fails_fp8_gates():
    properties = torch.cuda.get_device_properties("cuda:0")
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability() == (8, 0)
    assert properties.name == torch.cuda.get_device_name() == torch.npu.get_device_name()
    assert properties.total_memory > 2**30 and properties.multi_processor_count > 0 and torch.cuda.is_bf16_supported()
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.cuda.get_device_capability(5)


def test_memory_statistics_follow_the_named_card():
    before = [torch.cuda.memory_allocated(card) for card in (0, 1)]
    held = torch.empty(2**20, device="cuda:1")
    assert torch.cuda.memory.memory_allocated(held.device) - before[1] >= 2**22
    assert torch.cuda.memory_allocated("cuda:0") <= before[0]


def test_running_out_of_memory_can_be_caught_in_forward_and_backward():
    python("""
        import npu_compat, pytest, torch

        def fails(function, *args):
            with pytest.raises(torch.cuda.OutOfMemoryError, match="NPU out of memory. Tried to allocate 4096.00 GiB"):
                function(*args)

        fails(lambda: torch.empty(2**40, device="cuda"))  # This is the first use of a card.
        x = torch.ones(1, device="cuda", requires_grad=True)
        fails(torch.ones(1).expand(2**40).cuda)
        x.register_hook(lambda grad: grad.new_empty(2**40))
        fails(x.sum().backward)
        assert (x * 2).item() == 2
    """)


def test_streams_and_events():
    side, start, end = torch.cuda.Stream("cuda:1"), torch.cuda.Event(True), torch.cuda.streams.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream(1) == side and isinstance(torch.cuda.current_stream(), torch.cuda.Stream)
    torch.cuda.set_device(0)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 0 and torch.cuda.current_stream(1) != side


def test_graphs_are_torch_npus():
    assert torch.cuda.CUDAGraph is torch.cuda.graphs.CUDAGraph is torch.npu.NPUGraph
    graph = torch.cuda.CUDAGraph()
    capture = torch.cuda.graph(cuda_graph=graph, capture_error_mode="relaxed")
    assert isinstance(capture, torch.npu.graph) and (capture.npu_graph, capture.capture_error_mode) == (
        graph,
        "relaxed",
    )


def test_nvtx_ranges_nest():
    assert torch.cuda.nvtx.range_push("outer") == 0
    with torch.cuda.nvtx.range("step {}", 1), torch.autograd.profiler.emit_nvtx():
        assert (torch.cuda.nvtx.range_push("inner"), torch.cuda.nvtx.range_pop()) == (2, 2)
        torch.cuda.nvtx.mark("here")
    assert (torch.cuda.nvtx.range_pop(), torch.cuda.nvtx.range_pop()) == (0, -1)


def test_generators():
    def draw():
        return torch.randn(4, device="cuda", generator=torch.Generator(device="cuda").manual_seed(7))

    close(draw(), draw(), 0)
    assert isinstance(torch.default_generator, torch.Generator) and issubclass(torch._C.Generator, torch.Generator)
    torch.cuda.manual_seed_all(5)
    assert [generator.initial_seed() for generator in torch.cuda.default_generators] == [5, 5]

    class Named(torch.Generator):
        pass

    assert type(Named("cuda")) is Named and not isinstance(torch.Generator(), Named)


def test_rng_state_is_restored():
    state = torch.cuda.get_rng_state()
    first = torch.rand(4, device="cuda")
    torch.cuda.random.set_rng_state(state, device="cuda:0")
    close(torch.rand(4, device="cuda"), first, 0)
    assert not torch.equal(torch.rand(4, device="cuda"), first)


@pytest.mark.filterwarnings("ignore:.*fork_rng")
@pytest.mark.parametrize("options", [{}, {"devices": [0]}, {"devices": ["cuda:0"], "device_type": "cuda"}])
def test_fork_rng(options):
    with torch.random.fork_rng(**options):
        inside = torch.rand(4, device="cuda")
    close(torch.rand(4, device="cuda"), inside, 0)


def test_pinned_loading():
    batches = list(torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches)
    on_card(batches[0].cuda(non_blocking=True))


def test_a_jiterator_function_can_be_defined_but_not_called():
    twice = torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T a) { return a + a; }")
    with pytest.raises(NotImplementedError, match=r"torch\.cuda\.jiterator has no counterpart.*torch operators"):
        twice(torch.ones(1, device="cuda"))


def test_streams_of_a_card_that_is_not_yet_in_use():
    python("""
        import npu_compat, torch
        started = []
        torch.cuda._lazy_call(lambda: started.append(True))
        assert not started
        torch.ones(1).cuda()
        assert started
        current, default = torch.cuda.current_stream(1), torch.cuda.default_stream("cuda:1")
        assert current == default and current.device.index == 1 and current.npu_stream
        assert torch.cuda.current_device() == 0
    """)


def test_stream_priorities():
    assert torch.cuda.Stream.priority_range() == (0, -1)
    assert [torch.cuda.Stream(priority=wanted).priority for wanted in (1, 0, -1, -5)] == [0, 0, -1, -1]
    with torch.cuda.stream(torch.cuda.Stream("cuda", -1)):
        assert (torch.cuda.current_stream().priority, torch.cuda.default_stream().priority) == (-1, 0)


def test_properties_are_values():
    first, again, second = map(torch.cuda.get_device_properties, (0, "cuda:0", 1))
    assert first == again != second and len({first, again, second}) == 2
    assert first.max_threads_per_multi_processor // first.warp_size > 0 and "gfx" not in first.gcnArchName


def test_a_generators_offset_replays_its_numbers():
    offset = torch.cuda._get_rng_state_offset("cuda:0")
    first = torch.rand(4, device="cuda")
    assert torch.cuda._get_rng_state_offset() > offset
    torch.cuda._set_rng_state_offset(offset, device=torch.device("cuda"))
    close(torch.rand(4, device="cuda"), first, 0)


def test_allocator_settings_reach_torch_npu_or_are_announced(monkeypatch):
    torch.ones(1).cuda()
    accepted = []
    if real := getattr(torch.npu.memory, "_set_allocator_settings", None):
        monkeypatch.setattr(
            torch.npu.memory, "_set_allocator_settings", lambda text: (real(text), accepted.append(text))
        )
    with pytest.warns(FallbackWarning, match="cannot take pinned_use_cuda_host.*PYTORCH_CUDA_ALLOC_CONF") as said:
        torch.cuda.memory._set_allocator_settings("expandable_segments:False,pinned_use_cuda_host_register:True")
    assert accepted == (["expandable_segments:False"] if real else [])
    assert ("expandable_segments" in str(said[-1].message)) == (not real)
