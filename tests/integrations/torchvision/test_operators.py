"""torchvision's compiled operators and JPEG codec on the card, against the CPU in float32."""

import copy

import pytest
import torch

import npu_compat
from support import close, on_card

torchvision = pytest.importorskip("torchvision")
ops, io = torchvision.ops, torchvision.io

pytestmark = pytest.mark.filterwarnings("ignore:npu_compat")

# These values are exact in both half formats.
BOXES = torch.tensor([[0.0, 0, 4, 4], [0.5, 0, 4, 4], [3, 3.5, 7, 7]])
POOLINGS = [ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool]
both_halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().float()


def on_the_cpu():
    return {each["what"]: each["count"] for each in npu_compat.report()["fallbacks"] if each["kind"] == "cpu"}


@both_halves
@pytest.mark.parametrize("autocast", [False, True])
def test_nms(dtype, autocast):
    boxes = BOXES.to("cuda:1", torch.float32 if autocast else dtype)
    with torch.autocast("cuda", dtype, enabled=autocast):
        kept = ops.nms(boxes, torch.tensor([0.5, 0.75, 0.25]).to("cuda:1", dtype), 0.5)
    assert (kept.tolist(), kept.dtype, kept.device) == ([1, 2], torch.int64, torch.device("cuda:1"))
    assert on_the_cpu() == {"torchvision::nms": 1}


@both_halves
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("pool", POOLINGS)
def test_pooling_of_regions(pool, dtype, autocast):
    reference = values(1, 8, 8, 8).requires_grad_()
    expected = pool(reference, [BOXES], 2)
    expected.square().sum().backward()
    features = reference.detach().to("cuda", dtype).requires_grad_()
    with torch.autocast("cuda", dtype, enabled=autocast):
        actual = pool(features, [BOXES.to("cuda", torch.float32 if autocast else dtype)], 2)
    actual.float().square().sum().backward()
    on_card(actual, features.grad)
    assert actual.dtype == dtype
    close(actual, expected, 1e-2)
    close(features.grad, reference.grad, 3e-2)


def test_deformable_convolution_under_autocast_keeps_float32_weight_gradients():
    torch.manual_seed(0)
    reference, image, offsets = ops.DeformConv2d(2, 3, 3), values(1, 2, 5, 5), values(1, 18, 3, 3)
    layer = copy.deepcopy(reference).cuda()
    with torch.autocast("cuda"):
        actual = layer(image.cuda().half(), offsets.cuda().half())
    expected = reference(image, offsets)
    for result in (actual, expected):
        (result.float().sum() * 2**15).backward()  # With this loss scale, the weights' gradient overflows float16.
    assert actual.dtype == torch.float16 and reference.weight.grad.abs().max() > torch.finfo(torch.float16).max
    close(actual, expected, 1e-2)
    close(layer.weight.grad / 2**15, reference.weight.grad / 2**15)


def test_float64_is_not_narrowed():
    features = values(1, 1, 8, 8).double() / 3
    with torch.autocast("cuda"):
        actual = ops.roi_align(features.cuda(), [BOXES.double().cuda()], 2)
    close(actual, ops.roi_align(features, [BOXES.double()], 2), 1e-14)


def small_mask_rcnn():
    from torchvision.models.detection import anchor_utils, faster_rcnn, mask_rcnn

    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, stride=4), torch.nn.ReLU())
    backbone.out_channels = 8
    return mask_rcnn.MaskRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_head=faster_rcnn.TwoMLPHead(8 * 9, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 2),
        mask_roi_pool=ops.MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(8, (8,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 2),
        rpn_nms_thresh=0.9,
    )


def test_mask_rcnn_trains_with_mixed_precision():
    """Each batch of the samplers exceeds the number of proposals, so no random choice separates the two devices."""
    image, mask = torch.zeros(3, 32, 32), torch.zeros(1, 32, 32, dtype=torch.uint8)
    image[:, 8:24, 4:20], mask[:, 8:24, 4:20] = 1, 1
    target = {"boxes": torch.tensor([[4.0, 8, 20, 24]]), "labels": torch.tensor([1]), "masks": mask}

    def train(device):
        model, losses = small_mask_rcnn().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        scaler = torch.amp.GradScaler("cuda", 128, enabled=device == "cuda")
        for _ in range(4):
            with torch.autocast("cuda", enabled=device == "cuda"):
                loss = sum(model([image.to(device)], [{key: each.to(device) for key, each in target.items()}]).values())
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        with torch.autocast("cuda", enabled=device == "cuda"), torch.no_grad():
            return losses, model.eval()([image.to(device)])[0]

    (losses, found), (expected, _) = train("cuda"), train("cpu")
    assert losses == pytest.approx(expected, rel=0.02) and losses[-1] < 0.95 * losses[0]
    on_card(*found.values())
    assert len(found["boxes"]) == len(found["masks"]) > 0


IMAGE = torch.arange(3 * 16 * 8).reshape(3, 16, 8).to(torch.uint8)


@pytest.mark.parametrize("device", ["cuda:1", "npu:1", torch.device("cuda", 1)], ids=repr)
@pytest.mark.parametrize("mode", ["RGB", "GRAY"])
def test_decode_jpeg(device, mode):
    file, mode = io.encode_jpeg(IMAGE), io.ImageReadMode[mode]
    images = [io.decode_jpeg(file, mode, device), *io.decode_jpeg([file, file], mode, device)]
    on_card(*images)
    for image in images:
        assert image.get_device() == 1 and image.is_contiguous()
        assert torch.equal(image.cpu(), io.decode_jpeg(file, mode))
    assert on_the_cpu() == {"decode_jpeg": 2}


def test_decode_jpeg_of_other_bytes_says_so():
    with pytest.raises(RuntimeError, match="Not a JPEG"):
        io.decode_jpeg(io.encode_png(IMAGE), device="cuda")


def test_encode_jpeg():
    files = [io.encode_jpeg(IMAGE.cuda(), 90), *io.encode_jpeg([IMAGE.cuda()], 90)]
    on_card(*files)
    assert all(torch.equal(file.cpu(), io.encode_jpeg(IMAGE, 90)) for file in files)
