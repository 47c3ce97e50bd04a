"""The nvidia-smi stand-in and ``npu-compat devices``."""

import json
import os

import pytest

from npu_compat.processes import cards, startup
from support import card_environment, cli, laptop_environment, run

A2 = """
+------------------------------------------------------------------------------------------------+
| npu-smi 24.1.rc3                 Version: 24.1.rc3                                             |
| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip                      | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+===========================+===============+====================================================+
| 2     910B1               | OK            | 94.6        49                0    / 0             |
| 0                         | 0000:C1:00.0  | 0           0    / 0          3373 / 65536         |
+===========================+===============+====================================================+
| 5     910B1               | Warning       | NA          51                0    / 0             |
| 0                         | 0000:01:00.0  | 87          0    / 0          61879/ 65536         |
+===========================+===============+====================================================+
| NPU     Chip              | Process id    | Process name             | Process memory(MB)      |
| 5       0                 | 4242          | python                   | 58000                   |
| No running processes found in NPU 2                                                            |
"""
A3 = """
| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip  Phy-ID              | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+===========================+===============+====================================================+
| 0     Ascend910           | OK            | 178.5       36                0    / 0             |
| 0     0                   | 0000:9D:00.0  | 0           0    / 0          3416 / 65536         |
+------------------------------------------------------------------------------------------------+
| 0     Ascend910           | OK            | -           36                0    / 0             |
| 1     1                   | 0000:9F:00.0  | 0           0    / 0          3195 / 65536         |
"""


def shell(line, status=0, **variables):
    return run("sh", "-c", line, env=startup.environment_with_layer(card_environment(**variables)), status=status)


@pytest.fixture
def path_with_npu_smi(tmp_path):
    (tmp_path / "npu-smi").write_text(f"#!/bin/sh\ncat <<'END'{A2}END\n")
    (tmp_path / "npu-smi").chmod(0o755)
    return f"{tmp_path}:{os.defpath}"


def test_npu_smi_tables_are_read():
    assert cards.parse_npu_smi(A2) == [
        cards.Card(0, "Ascend910B1", 65536, 3373, 0, 49, 94.6, "0000:C1:00.0", "OK"),
        cards.Card(1, "Ascend910B1", 65536, 61879, 87, 51, None, "0000:01:00.0", "Warning"),
    ]
    assert [(card.index, card.name, card.memory_used_mib) for card in cards.parse_npu_smi(A3)] == [
        (0, "Ascend910", 3416),
        (1, "Ascend910", 3195),
    ]
    assert cards.parse_npu_smi("dcmi module initialize failed. ret is -8020") == []


def test_the_cards_are_those_that_torch_reports():
    import torch

    name, mebibytes = torch.npu.get_device_name(0), torch.npu.get_device_properties(0).total_memory // 2**20
    listed = shell("nvidia-smi -L").stdout
    assert [line.partition(" (")[0] for line in listed.splitlines()] == [f"GPU 0: {name}", f"GPU 1: {name}"]
    assert shell("nvidia-smi --list-gpus").stdout == listed
    assert shell("nvidia-smi --query-gpu=index,count,gpu_name,memory.total --format=csv").stdout.splitlines() == [
        "index, count, name, memory.total [MiB]",
        f"0, 2, {name}, {mebibytes} MiB",
        f"1, 2, {name}, {mebibytes} MiB",
    ]
    assert cli("devices").stdout.count(name) == 2


def test_emulated_cards_are_labelled():
    assert shell("nvidia-smi -L", NPU_COMPAT_EMULATED=2).stdout.count("emulated") == 2
    assert cli("devices", env=card_environment(NPU_COMPAT_EMULATED=2)).stdout.count("(emulated)") == 2


def test_a_script_finds_the_freest_card_with_no_environment_activated(path_with_npu_smi):
    query = "nvidia-smi --query-gpu=memory.free,index --format=csv,noheader,nounits"
    assert shell(f"{query} | sort -nr", PATH=path_with_npu_smi).stdout == "62163, 0\n3657, 1\n"
    query = "nvidia-smi -i 1 --query-gpu utilization.gpu,power.draw,fan.speed,temperature.gpu --format csv,noheader"
    assert shell(query, PATH=path_with_npu_smi).stdout == "87 %, [N/A], [N/A], 51\n"


def test_nvidia_smi_with_no_argument_shows_each_card(path_with_npu_smi):
    heading, *rows = shell("set -e; nvidia-smi", PATH=path_with_npu_smi).stdout.splitlines()
    assert "stand-in" in heading and len(rows) == 2
    assert rows[1] == "  1  Ascend910B1  memory 61879 MiB / 65536 MiB  utilization 87 %"


def test_only_the_ascend_list_hides_cards_from_nvidia_smi():
    query = "nvidia-smi --query-gpu=index --format=csv,noheader"
    derived = {"ASCEND_RT_VISIBLE_DEVICES": 1, "_NPU_COMPAT_SET_ASCEND_RT_VISIBLE_DEVICES": 1}
    assert shell(query, CUDA_VISIBLE_DEVICES=1, **derived).stdout == "0\n1\n"
    assert shell(query, ASCEND_RT_VISIBLE_DEVICES=1).stdout == "1\n"
    assert "No devices were found" in shell(query, status=6, ASCEND_RT_VISIBLE_DEVICES="").stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--format=csv", 2, "needs --query-gpu"),
        ("topo -m", 2, "topo is not supported"),
        ("-L -l 1", 2, "-l is not supported"),
        ("--query-gpu=name", 2, "needs --format=csv"),
        ("--query-gpu=name --format=xml", 2, "needs --format=csv"),
        ("--query-gpu=compute_cap --format=csv", 2, '"compute_cap" is not a valid field'),
        ("--query-gpu=name --format=csv --id=2", 6, "There is no card '2'"),
        ("-L -i", 2, "-i needs a value"),
    ],
)
def test_anything_else_fails_clearly(arguments, status, message):
    done = shell(f"nvidia-smi {arguments}", status=status)
    assert done.stdout == ""
    assert message in done.stderr


def test_devices_lists_what_a_script_would_see():
    assert cli("devices", "--count").stdout == "2\n"
    one = card_environment(CUDA_VISIBLE_DEVICES=1)
    assert cli("devices", "--count", env=one).stdout == "1\n"
    done = cli("devices", env=one)
    assert [line.split()[:2] for line in done.stdout.splitlines()] == [["Device", "Card"], ["cuda:0", "1"]]
    assert "hides 1 of this machine's 2 cards" in done.stderr


def test_devices_says_why_there_is_none():
    done = cli("devices", "--count", env=laptop_environment(), status=1)
    assert done.stdout == "0\n"
    assert "no Ascend card" in done.stderr
    assert "UUID" in cli("devices", env=card_environment(CUDA_VISIBLE_DEVICES="GPU-1"), status=1).stderr


def test_devices_as_json():
    listed = json.loads(cli("devices", "--json", env=card_environment(CUDA_VISIBLE_DEVICES=1)).stdout)
    assert (listed["version"], listed["emulated"]) == (1, True)
    assert [(card["index"], card["name"]) for card in listed["cards"]] == [(1, "Ascend910B3")]
