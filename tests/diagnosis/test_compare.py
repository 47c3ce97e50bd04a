"""`run --compare` finds a wrong kernel, passes a right one, and leaves the job as it was."""

import contextlib
import json
import sys
import textwrap
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from npu_compat.core.edits import Edits
from npu_compat.core.settings import COMPARE_FILE
from npu_compat.diagnosis.compare import reference, results, rounding, sampler
from npu_compat.torch_internals import dispatcher, registry
from support import cli, laptop_environment
from tiny_transformers import causal_twins

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def comparing(tmp_path):
    """Compares what runs inside it, and fills the dictionary that it yields when it ends."""

    @contextlib.contextmanager
    def inside():
        path, edits, found = results.variables_for_run(str(tmp_path / "found.json"))[COMPARE_FILE], Edits(), {}
        sampler.Sampler(results.Results(path)).start(edits)
        try:
            yield found
        finally:
            edits.undo()
        found.update(json.loads((tmp_path / "found.json").read_text()))

    return inside


@contextlib.contextmanager
def planted(operator, spoil):
    """Makes an operator's result wrong on the card. It stands before the card's kernel, which so stays in place."""
    edits = Edits()
    registry.wrap_key(
        edits, dispatcher.find(operator), registry.BACKEND_SELECT, lambda proceed, *a, **k: spoil(proceed(*a, **k))
    )
    try:
        yield
    finally:
        edits.undo()


def scaled(factor):
    def spoil(result):
        first = result[0] if isinstance(result, tuple) else result
        first.copy_(first.cpu() * factor)
        return result

    return spoil


def fine_tune(dtype):
    model = causal_twins("Llama", "eager", attention_dropout=0.1)[1].to(dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
    for _ in range(2):
        tokens = torch.randint(50, (2, 12), device="cuda")
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return [
        *(weight.detach().cpu() for weight in model.parameters()),
        torch.rand(3),
        torch.rand(3, device="cuda").cpu(),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_clean_fine_tuning_run_has_no_mismatch_and_is_unchanged(comparing, dtype):
    expected = fine_tune(dtype)
    with comparing() as found:
        actual = fine_tune(dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert found["mismatches"] == [] and found["compared"] > 100
    assert {entry["reason"] for entry in found["not_compared"]} - {"fused, with no CPU reference"} == {"random"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("operator", "work"),
    [
        ("erf", lambda x: x.erf()),
        ("mm", lambda x: x.mm(x.T)),
        # Before torch 2.9, autograd stops calling this operator once any test has put a complex tensor on a card.
        ("matmul_backward", lambda x: torch.ops.aten.matmul_backward(*[x.detach()[:, :8]] * 3, [True, True])),
        ("mul_.Tensor", lambda x: x.detach().clone().mul_(x.detach())),
        ("sum.dim_IntList", lambda x: x.sum(1)),
        ("tanh_backward", lambda x: x.tanh().sum().backward()),
        ("_softmax", lambda x: x.softmax(-1)),
    ],
)
def test_a_planted_fault_gives_one_mismatch_at_the_users_line(comparing, operator, work, dtype):
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).to("cuda", dtype).requires_grad_()
    with planted(operator, scaled(1.05)), comparing() as found:
        for _ in range(5):
            work(x)
    (mismatch,) = found["mismatches"]
    assert (mismatch["operator"], mismatch["calls"]) == (f"aten::{operator}", 3)
    assert (mismatch["file"], mismatch["line"]) == (__file__, work.__code__.co_firstlineno)
    assert mismatch["error"] > mismatch["allowed"] > 0


@pytest.mark.parametrize(
    ("operator", "spoil", "work", "words"),
    [
        ("erf", scaled(torch.nan), torch.erf, "the worst is nan"),
        ("erf", lambda result: result[:2], torch.erf, "the shape is [2]"),
        ("argmax", lambda result: result.fill_(0), torch.argmax, "the worst is 0 where the CPU gives 3"),
        ("sort.stable", lambda pair: (pair[0], pair[1].fill_(0)), lambda x: x.sort(stable=True), "3 of 4 values"),
        ("_local_scalar_dense", lambda number: number + 1, lambda x: x[0].item(), "the worst is 1"),
    ],
)
def test_other_kinds_of_wrong_result_are_found(comparing, operator, spoil, work, words):
    with planted(operator, spoil), comparing() as found:
        work(torch.arange(4.0, device="cuda"))
    (mismatch,) = found["mismatches"]
    assert words in mismatch["difference"]


def test_a_fault_is_found_beside_a_masks_huge_values_and_in_a_thread(comparing):
    scores = torch.ones(4, 4, device="cuda")
    mask = torch.full((4, 4), torch.finfo(torch.float32).min, device="cuda").triu(1)
    with planted("add.Tensor", lambda result: result.copy_(result.cpu() + 0.01)), comparing() as found:
        thread = threading.Thread(target=lambda: scores + mask)
        thread.start()
        thread.join()
    assert [mismatch["difference"][:15] for mismatch in found["mismatches"]] == ["10 of 16 values"]


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((2, 3), (3,)), ((3,), (5, 3, 2)), ((5, 2, 3), (3, 4)), ((5, 1, 2, 3), (4, 3, 2))]
)
def test_the_gradient_of_each_form_of_matmul_is_compared(comparing, shapes):
    left, right = (torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes)
    with comparing() as found:
        (left @ right).sum().backward()
    assert found["mismatches"] == [] and found["not_compared"] == []


def test_indices_may_name_any_of_several_equal_elements(comparing):
    with planted("topk", lambda pair: (pair[0], pair[1].copy_(pair[1].cpu().flip(0)))), comparing() as found:
        torch.ones(5, device="cuda").topk(3)
    assert found["mismatches"] == [] and found["not_compared"] == []


@given(st.sampled_from(DTYPES), st.integers(2, 2000), st.integers(0, 99), st.sampled_from([1e-3, 1.0, 30.0]))
def test_a_sum_in_another_order_is_rounding_even_where_it_cancels(dtype, length, seed, size):
    x = torch.randn(16, length, generator=torch.Generator().manual_seed(seed)) * size
    x = (x - x.mean(1, keepdim=True)).to(dtype)
    one_by_one = torch.from_numpy(x.float().numpy().cumsum(1)[:, -1]).to(dtype)
    exact, moved = rounding.widened(x).sum(1), rounding.perturbing(hf32=False)(x).sum(1)
    assert rounding.first_difference([one_by_one], [exact], [[moved]], hf32=False) is None
    assert rounding.first_difference([one_by_one + x.abs().sum(1) / 4], [exact], [[moved]], hf32=False)


@pytest.mark.parametrize("allowed", [False, True])
def test_hf32s_rounding_is_a_mismatch_only_where_it_is_switched_off(comparing, request, allowed):
    request.addfinalizer(lambda: setattr(torch.npu.matmul, "allow_hf32", False))
    torch.npu.matmul.allow_hf32 = allowed
    x = torch.rand(8, 8, generator=torch.Generator().manual_seed(0)).cuda()
    with planted("mm", lambda result: result.copy_(result.cpu().half())), comparing() as found:
        x.mm(x)
    assert len(found["mismatches"]) == (not allowed)


def test_what_was_not_compared_is_named(comparing, monkeypatch):
    import torch_npu

    monkeypatch.setattr(reference, "_MOST_ELEMENTS", 100)
    small, large = torch.ones(2, 8, device="cuda"), torch.ones(101, device="cuda")
    with comparing() as found:
        torch.rand_like(small), large.exp(), torch_npu.npu_swiglu(small)
    reasons = {entry["operator"]: entry["reason"] for entry in found["not_compared"]}
    assert reasons == {
        "aten::rand_like": "random",
        "aten::exp": "too large: over 100 elements",
        "npu::npu_swiglu": "fused, with no CPU reference",
    }


def test_convolutions_compiled_code_and_inference_mode_run_under_it(comparing):
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.MaxPool2d(2), torch.nn.Flatten()]
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(2, 3, 8, 8, device="cuda")
    with comparing() as found:
        with torch.autocast("cuda"):
            F.cross_entropy(model(x), torch.tensor([0, 1], device="cuda")).backward()
        doubled = torch.compile(lambda x: x.sin() * 2, backend="eager", fullgraph=True)(x)
        with torch.inference_mode():
            model.eval()(x).tolist()
    torch.testing.assert_close(doubled.cpu(), x.cpu().sin() * 2)
    assert found["mismatches"] == [] and found["compared"] > 10


@pytest.mark.ranks
@pytest.mark.slow
def test_under_torchrun_the_ranks_share_one_file_and_one_summary(tmp_path):
    source = """
        import os, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("nccl")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        fault = torch.library.Library("aten", "IMPL")
        fault.impl("erf", lambda t: (t.cpu().erf() * 1.05).to(t.device), "PrivateUse1")
        model = fully_shard(torch.nn.Linear(4, 4).cuda())
        model(torch.randn(4, 4, device="cuda")).erf().sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        dist.destroy_process_group()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = cli("run", "--compare", "found.json", *launcher, "--nproc-per-node=2", "job.py", cwd=tmp_path)
    found = json.loads((tmp_path / "found.json").read_text())
    (mismatch,) = found["mismatches"]
    assert (found["version"], mismatch["line"], mismatch["ranks"]) == (1, 9, [0, 1])
    assert "in 1 place:\n  aten::erf at " in done.stderr and "not compared (a collective)" in done.stderr


def test_a_run_that_compared_nothing_says_so_and_keeps_the_jobs_status(tmp_path):
    (tmp_path / "found.json").write_text("an earlier run")
    arguments = ["run", "--compare", tmp_path / "found.json", "--", "-c", "raise SystemExit(7)"]
    assert "shows nothing about the card" in cli(*arguments, env=laptop_environment(), status=7).stderr
    assert json.loads((tmp_path / "found.json").read_text())["compared"] == 0


@pytest.mark.parametrize(("path", "words"), [("/dev/null", "regular file"), ("absent/found.json", "cannot write")])
def test_an_unfit_file_is_refused_before_the_job_starts(tmp_path, path, words):
    done = cli("run", "--compare", path, "--", "-c", "print('started')", cwd=tmp_path, status=2)
    assert words in done.stderr and not done.stdout
