import os
import warnings
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_compat.processes.visible_devices import ASCEND, CUDA, parse_ascend, parse_cuda, selection
from support import card_environment, python

ENTRIES = st.sampled_from(["0", "1", "2", "3", "7", "8", "12", "-1", "", " 2", "1x", "x", "+3"])


@pytest.mark.parametrize(
    ("value", "ids", "notice", "error"),
    [
        ("1", (1,), None, None),
        ("0, 2,", (0, 2), None, None),
        ("", (), None, None),
        ("-1", (), None, None),
        ("NoDevFiles", (), None, None),
        ("1,-1,2", (1,), None, None),
        ("3,1", (1, 3), "cuda:0 is card 1, cuda:1 is card 3", None),
        ("1,9,2", (1,), "card 9 does not exist: this machine has 4 cards, 0 to 3", None),
        ("0-3", (0,), "write numbers with commas", None),
        ("9", (), None, "card 9 does not exist"),
        ("1,1", (), None, "names card 1 twice"),
        ("GPU-8932f937", (), None, "UUID"),
        ("all", (), None, "'all' is not a card number"),
    ],
)
def test_cuda_lists(value, ids, notice, error):
    chosen = parse_cuda(value, 4)
    assert chosen.ids == ids
    for said, expected in ((chosen.notice, notice), (chosen.error, error)):
        assert said is None if expected is None else expected in said and f"{CUDA}={value}" in said


@given(st.lists(ENTRIES, max_size=5).map(",".join))
def test_cuda_lists_select_the_cards_that_torch_would(value):
    import torch

    with mock.patch("os.getenv", {CUDA: value}.get):
        theirs = torch.cuda._parse_visible_devices()
    if all(card < 8 for card in theirs) and "8" not in value and "12" not in value:
        assert parse_cuda(value, 8).ids == tuple(sorted(theirs))
    assert all(card < 8 for card in parse_cuda(value, 8).ids)


@given(st.lists(ENTRIES, max_size=5).map(",".join))
def test_ascend_lists_count_as_torch_npu_does(value):
    from torch_npu import npu

    with (
        mock.patch("os.getenv", {ASCEND: value}.get),
        mock.patch.object(npu, "_raw_device_count_ascend_hal", lambda: 8),
    ):
        assert len(parse_ascend(value, 8).ids) == npu._device_count_ascend_hal()


@given(st.text(max_size=6), st.text(max_size=6))
def test_no_value_makes_the_parsers_raise(cuda, ascend):
    for environment in ({CUDA: cuda}, {CUDA: cuda, ASCEND: ascend}):
        assert set(selection(environment, 2).ids) <= {0, 1}


def test_the_users_ascend_list_wins_and_says_so():
    chosen = selection({CUDA: "0", ASCEND: "2,3"}, 4)
    assert chosen.ids == (2, 3)
    assert "is ignored" in chosen.notice
    assert selection({CUDA: "2,3", ASCEND: "2,3"}, 4).notice is None


def test_changes_after_the_import():
    python("""
        import os, warnings, npu_compat
        from unittest import mock
        CUDA, ASCEND = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
        before = dict(os.environ)
        os.environ[CUDA] = "1"
        assert os.environ[ASCEND] == "1"
        with mock.patch.dict(os.environ, {CUDA: "-1"}):
            assert os.environ[ASCEND] == ""
        os.environ.update({CUDA: "0"})
        assert os.environ[ASCEND] == "0"
        for name in list(os.environ):
            if name not in before:
                del os.environ[name]
        assert os.environ == before

        os.environ[CUDA] = "1"
        os.environ[ASCEND] = "1"  # As Ray does. The value is the one that we derived, but it is no longer ours.
        with warnings.catch_warnings(record=True) as said:
            os.environ[CUDA] = "0"
            assert os.environ[ASCEND] == "1"
            os.environ[ASCEND] = "1,0"
            assert os.environ[ASCEND] == "0,1"
        assert ["is ignored" in str(said[0].message), "changes order" in str(said[1].message)] == [True, True]
        npu_compat.deactivate()
        assert os.environ[ASCEND] == "0,1"
    """)


def test_a_childs_own_list_beats_the_one_derived_for_its_parent():
    source = """
        import npu_compat, os, subprocess, sys
        show = "import importlib.util, os; importlib.util.find_spec('torch'); "
        show += "print(os.getenv('ASCEND_RT_VISIBLE_DEVICES'))"
        one = "CUDA_VISIBLE_DEVICES=1"
        for prefix in ("", one, "env -u CUDA_VISIBLE_DEVICES", f"{one} ASCEND_RT_VISIBLE_DEVICES=0,1"):
            subprocess.run(f'{prefix} {sys.executable} -c "{show}"', shell=True, check=True)
    """
    assert python(source, env=card_environment(CUDA_VISIBLE_DEVICES=0)).stdout.split() == ["0", "1", "None", "0,1"]


def test_torch_follows_the_list_until_the_card_starts():
    source = """
        import os, npu_compat, pytest, torch
        assert torch.npu.is_available() and torch.cuda.device_count() == 2
        os.environ["CUDA_VISIBLE_DEVICES"] = "GPU-8932f937"
        assert not torch.cuda.is_available() and not torch.npu.is_available()
        for use in (lambda: torch.ones(1).cuda(), lambda: torch.cuda.set_device(0)):
            with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES=GPU-8932f937 selects no card.*UUID"):
                use()
    """
    assert "cannot be selected by UUID" in python(source).stderr
    source = """
        import os, npu_compat, pytest, torch
        assert torch.npu.is_available() and torch.cuda.device_count() == 2
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        assert torch.ones(1).cuda().get_device() == 0
        with pytest.raises(RuntimeError):
            torch.ones(1, device="cuda:1")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        assert torch.cuda.device_count() == 1
    """
    assert "changed after the card started" in python(source).stderr


def test_an_unchanged_list_is_not_called_late(monkeypatch):
    import torch

    torch.ones(1).cuda()
    with warnings.catch_warnings(record=True) as said:
        monkeypatch.setenv(CUDA, "0,1")
    assert not said
    assert ASCEND not in os.environ


def test_require_refuses_a_list_that_selects_nothing():
    done = python("import npu_compat", env=card_environment(CUDA_VISIBLE_DEVICES=99, NPU_COMPAT_REQUIRE=1), status=1)
    assert "card 99 does not exist" in done.stderr


def test_losing_cards_to_the_ascend_list_is_reported_as_costly():
    source = "import npu_compat; print(*(entry['kind'] for entry in npu_compat.report()['fallbacks']))"
    for ascend, kind in (("1", "costly"), ("0,1", "changed")):
        environment = card_environment(**{CUDA: "0,1" if kind == "costly" else "0", ASCEND: ascend})
        assert python(source, env=environment).stdout == f"{kind}\n"


def test_saving_and_restoring_the_environment_changes_nothing():
    """datasets.load_dataset uses mock.patch.dict, and accelerate removes variables for a while."""
    source = """
        import npu_compat, os, torch, warnings
        from unittest import mock
        warnings.simplefilter("error", npu_compat.FallbackWarning)
        before = dict(os.environ)
        for _ in ("before the card starts", "after it"):
            for clear in (False, True):
                with mock.patch.dict(os.environ, {"ANYTHING": "1"}, clear=clear):
                    pass
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.pop("CUDA_VISIBLE_DEVICES")
            assert os.environ == before and not npu_compat.report()["fallbacks"]
            torch.ones(1).cuda()
            before = dict(os.environ)
    """
    python(source, env=card_environment(CUDA_VISIBLE_DEVICES=1, NCCL_SOCKET_IFNAME="lo"))
