"""How the stand-in looks to code that probes for flash-attn."""

import copy
import importlib
import importlib.metadata
import importlib.util
import inspect
import math
import pickle
import pkgutil
import sys

import flash_attn
import pytest
import torch
from flash_attn.layers.rotary import RotaryEmbedding

from support import python

MODULES = ["flash_attn", *(module.name for module in pkgutil.walk_packages(flash_attn.__path__, "flash_attn."))]
PUBLIC_MODULES = [name for name in MODULES if "._" not in name]


def test_it_has_a_spec_and_metadata():
    assert importlib.util.find_spec("flash_attn").submodule_search_locations
    versions = {importlib.metadata.version(name) for name in ("flash_attn", "flash-attn")}
    assert versions == {flash_attn.__version__} == {"2.8.3"}


@pytest.mark.parametrize(
    "statement",
    [
        "from flash_attn.modules.mha import MHA",
        "from flash_attn.ops.fused_dense import FusedDense",
        "from flash_attn import flash_attn_triton",
        "from flash_attn._attend import no_such_name",
        "from flash_attn.flash_attn_interface import FlashAttnFunc",
        *(f"from {module} import no_such_name" for module in PUBLIC_MODULES),
    ],
)
def test_what_is_absent_says_so(statement):
    with pytest.raises(ImportError, match="not supplied by npu_compat"):
        exec(statement, {})


def test_a_submodule_that_the_program_supplies_is_found(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.supplied", math)
    import flash_attn.supplied as by_name
    from flash_attn import supplied

    assert by_name is supplied is math


def test_the_spec_can_be_copied_and_pickled(monkeypatch):
    monkeypatch.delitem(sys.modules, "flash_attn")
    spec = importlib.util.find_spec("flash_attn")
    assert copy.deepcopy(spec).origin == pickle.loads(pickle.dumps(spec)).origin == flash_attn.__file__


@pytest.mark.parametrize("name", ["flash_attn.cute", "flash_attn_interface", "flash_attn_3", "flash_attn_2_cuda"])
def test_probing_for_what_is_absent_finds_nothing(name):
    assert importlib.util.find_spec(name) is None


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_modules_can_be_inspected_and_their_functions_pickled(name):
    module = importlib.import_module(name)
    assert not hasattr(module, "no_such_name") and inspect.unwrap(module) is module
    for _, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__.startswith("flash_attn"):
            assert pickle.loads(pickle.dumps(function)) is function


def test_options_are_named_in_the_signature_where_transformers_looks_for_them():
    names = inspect.signature(flash_attn.flash_attn_varlen_func).parameters
    assert {"dropout_p", "window_size", "softcap", "deterministic", "max_seqlen_q"} <= set(names)


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_every_form_of_inspect_sees_the_same_parameters(name):
    """ring-flash-attention builds its calls from getfullargspec, which does not look through a wrapper."""
    for _, function in inspect.getmembers(importlib.import_module(name), inspect.isfunction):
        assert inspect.getfullargspec(function) == inspect.getfullargspec(inspect.unwrap(function)), function
        assert inspect.signature(function, follow_wrapped=False) == inspect.signature(inspect.unwrap(function))


def test_nanotron_finds_attention_in_the_mha_module():
    from flash_attn.modules.mha import flash_attn_varlen_kvpacked_func

    assert flash_attn_varlen_kvpacked_func is flash_attn.flash_attn_varlen_kvpacked_func


@pytest.mark.parametrize(
    ("rest", "in_fp32"), [((True, "cuda"), True), ((False, "cuda"), False), (("cuda",), True), ((0,), True)]
)
def test_rotary_embedding_takes_the_arguments_of_2_6_and_of_2_8(rest, in_fp32):
    rotary = RotaryEmbedding(16, 10000.0, False, None, *rest).bfloat16()
    rotary._update_cos_sin_cache(300, rotary.inv_freq.device, torch.float32)
    assert rotary.inv_freq.is_cuda and rotary.pos_idx_in_fp32 == in_fp32
    position = 257.0 if in_fp32 else 256.0  # bfloat16 has no 257.
    assert rotary._cos_cached[257, 0].item() == pytest.approx(math.cos(position), abs=1e-2)


def test_deactivate_withdraws_it():
    python("""
        import importlib.util, sys, npu_compat, flash_attn.bert_padding, torch
        npu_compat.deactivate()
        assert importlib.util.find_spec("flash_attn") is None and "data" not in vars(torch.Tensor)
        assert not [finder for finder in sys.meta_path if type(finder).__module__.startswith("npu_compat.standins")]
    """)
