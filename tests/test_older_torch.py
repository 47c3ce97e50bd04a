"""What works by itself on the newest torch, and needs the layer's help on 2.5 to 2.8. CI runs this on every stack."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

from npu_compat.core import routes
from support import close, on_card


def test_a_group_is_bound_to_a_device():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        mesh = dist.init_device_mesh("cuda", (1, 1))
        for group in (dist.group.WORLD, dist.new_group([0]), mesh.get_group(1)):
            x = torch.ones(2, device="cuda")
            dist.all_reduce(x, dist._make_nccl_premul_sum(0.25), group)
            assert x.tolist() == [0.25, 0.25]
        assert dist.group.WORLD.bound_device_id == device
    finally:
        dist.destroy_process_group()


def test_a_dtensor_moves_to_the_host_and_back():
    from torch.distributed.tensor import DTensor

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = DTensor.from_local(torch.arange(4.0, device="cuda"), dist.init_device_mesh("cuda", (1,)))
        for host in (x.cpu(), x.to("cpu"), x.to("cpu", torch.half)):
            assert host.to_local().is_cpu
            for back in (host.cuda(), host.to("cuda"), host.type_as(x)):
                on_card(back.to_local())
                assert back.to_local().tolist() == [0, 1, 2, 3]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins_its_batches(workers):
    loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True, num_workers=workers)
    assert [(batch.tolist(), batch.is_pinned()) for batch in loader] == [([0, 1], True), ([2, 3], True)]


def test_reduce_overhead(fresh_compiler):
    step = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead")
    for start in range(3):
        x = torch.arange(4.0) + start
        close(step(x.cuda()), x.sin() * 2)


def test_attention_in_one_graph(fresh_compiler):
    from flash_attn import flash_attn_func

    q = torch.randn(1, 8, 2, 16, generator=torch.Generator().manual_seed(0))
    out = torch.compile(flash_attn_func, fullgraph=True)(*[q.half().cuda()] * 3, causal=True)
    on_card(out)
    expected = torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, is_causal=True)
    close(out, expected.transpose(1, 2), 1e-2)


def test_or_in_place():
    mask = torch.tensor([True, False, False], device="cuda")
    mask |= torch.tensor([False, True, False], device="cuda")
    assert mask.tolist() == [True, True, False]


def test_a_packed_fine_tuning_step():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.1, **sizes)
    reference = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
    options = {"attn_implementation": "flash_attention_2", "torch_dtype": torch.float16}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).cuda()
    model.load_state_dict(reference.state_dict())
    samples = [torch.randint(0, 64, (1, length)) for length in (7, 9)]
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": ids[0].tolist()} for ids in samples])

    expected = sum(reference(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in samples) / 14
    loss = model(**{name: value.cuda() for name, value in batch.items()}, use_cache=False).loss
    for each, its_loss in ((reference, expected), (model, loss)):
        its_loss.backward()
        torch.optim.SGD(each.parameters(), lr=1.0).step()
    close(loss, expected, 2e-3)
    for weight, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        close(weight, wanted, 2e-3)
    assert routes.ATTENTION["npu_fusion_attention TND"]
