"""What is asked of each kind of model. A scenario is a function from a model to a tensor on the CPU."""

import inspect
from functools import partial

import torch

IDS = torch.randint(8, 100, (2, 12), generator=torch.Generator().manual_seed(1))
LEFT = torch.tensor([[0] * 4 + [1] * 8, [1] * 12])
RIGHT = LEFT.flip(1)
SAMPLES = (slice(0, 7), slice(7, 12))
POSITIONS = torch.cat([torch.arange(7), torch.arange(5)])[None]
BOUNDS = torch.tensor([0, 7, 12], dtype=torch.int32)
BOUNDARIES = {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS, "max_length_q": 7, "max_length_k": 7}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def moved(model, inputs):
    device = next(model.parameters()).device
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}


def output(model, **inputs):
    result = model(**moved(model, inputs))
    return (result[0] if getattr(result, "logits", None) is None else result.logits).cpu()


def forward(model, keep=None, mode=torch.no_grad, **inputs):
    with mode():
        return output(model, **inputs)[... if keep is None else keep.bool()]


def generate(model, **inputs):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "disable_compile": True}
    result = model.generate(**moved(model, inputs), **options, return_dict_in_generate=True, output_logits=True)
    return torch.stack(result.logits).cpu()


def gradients(model, run):
    model.train().zero_grad()
    try:
        model.gradient_checkpointing_enable()
        result = run(model, mode=torch.enable_grad)
        (result * random(*result.shape)).sum().backward()
    finally:
        model.eval().gradient_checkpointing_disable()
    return torch.cat([torch.zeros(p.numel()) if p.grad is None else p.grad.flatten().cpu() for p in model.parameters()])


def packed(model, mode=torch.no_grad, **options):
    """The reference, which is on the CPU, runs each sample alone."""
    if not next(model.parameters()).is_cpu:
        return forward(model, mode=mode, input_ids=IDS[:1], position_ids=POSITIONS, **options)
    parts = [forward(model, mode=mode, input_ids=IDS[:1, part], position_ids=POSITIONS[:, part]) for part in SAMPLES]
    return torch.cat(parts, 1)


@torch.no_grad()
def second_chunk(model):
    first = model(**moved(model, {"input_ids": IDS[:, :8], "attention_mask": LEFT[:, :8], "use_cache": True}))
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return output(model, input_ids=IDS[:, 8:], attention_mask=LEFT, use_cache=True, **{name: getattr(first, name)})


def padded(mask, **options):
    return partial(forward, keep=mask, input_ids=IDS, attention_mask=mask, **options)


def text():
    return {"plain": padded(None), "left": padded(LEFT), "right": padded(RIGHT, mode=torch.inference_mode)}


def packing():
    return {"packed": packed, "packed, boundaries": partial(packed, **BOUNDARIES)}


def generation(**inputs):
    return {
        "beams": partial(generate, **inputs, num_beams=2),
        "static cache": partial(generate, **inputs, cache_implementation="static"),
    }


def encoder(model):
    return text() | packing() | {"gradients": partial(gradients, run=padded(RIGHT))}


def causal(model):
    return {
        **encoder(model),
        **generation(input_ids=IDS, attention_mask=LEFT),
        "packed, no cache": partial(packed, use_cache=False),
        "packed, gradients": partial(gradients, run=packed),
        "second chunk": second_chunk,
    }


def seq2seq(model):
    if not model.config.is_encoder_decoder:
        return text()

    def pair(mask, length, **options):
        return partial(
            forward, input_ids=IDS, attention_mask=mask, decoder_input_ids=IDS.flip(0)[:, :length], **options
        )

    return {
        "plain": pair(None, 7),
        "right": pair(RIGHT, 7),
        "left, equal lengths": pair(LEFT, 12),
        "both padded": pair(RIGHT, 12, keep=RIGHT.flip(0), decoder_attention_mask=RIGHT.flip(0)),
        "gradients": partial(gradients, run=pair(RIGHT, 7)),
        **generation(input_ids=IDS, attention_mask=RIGHT),
    }


def with_images(model):
    """Inputs with one image in each row. How many tokens an image takes is found by trying."""
    config, names = model.config, inspect.signature(model.forward).parameters
    vision, token = config.vision_config, getattr(config, "image_token_id", None) or config.image_token_index
    if "image_grid_thw" in names:
        width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        images = {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2), "pixel_values": random(32, width)}
    else:
        size = image_size(vision)
        images = {"pixel_values": random(2, 3, size, size)}
        if config.model_type in ("idefics2", "idefics3", "smolvlm"):
            images["pixel_values"] = images["pixel_values"][:, None]
        if config.model_type in ("pixtral", "mistral3", "lighton_ocr"):
            images["image_sizes"] = torch.tensor([[size, size]] * 2)
    for count in (4, 16, 17, 15, 1):
        ids = torch.cat([IDS[:, :6], torch.full((2, count), token), IDS[:, 6:]], 1)
        if "image_grid_thw" in names and getattr(config, "vision_start_token_id", None):
            ids[:, 5] = config.vision_start_token_id
        place = torch.arange(ids.shape[1])
        types = (place >= count + 8).expand(2, -1) if "paligemma" in config.model_type else ids == token
        inputs = {"input_ids": ids, "attention_mask": (place >= torch.tensor([[3], [0]])).long(), **images}
        inputs |= {name: types.long() for name in ("token_type_ids", "mm_token_type_ids") if name in names}
        if runs(partial(forward, model, **inputs)):
            return inputs
    raise ValueError("no count of image tokens fits")


def vlm(model):
    common = {"left": padded(LEFT), **packing()}
    try:
        inputs = with_images(model)
    except (AttributeError, TypeError, ValueError):
        return common | {"generation": partial(generate, input_ids=IDS, attention_mask=LEFT)}
    return common | {
        "images": partial(forward, keep=inputs["attention_mask"], **inputs),
        "images, no mask": partial(forward, **inputs | {"attention_mask": None}),
        "images, generation": partial(generate, **inputs),
    }


def image_size(config):
    size = getattr(config, "image_size", 64)
    return size if isinstance(size, int) else size[0]


def vision(model):
    size = image_size(model.config)
    return {"images": partial(forward, pixel_values=random(2, 3, size, size))}


def audio(model):
    config, name = model.config, model.main_input_name
    bins = getattr(getattr(config, "encoder_config", config), "num_mel_bins", None)
    bins = bins or getattr(config, "feature_projection_input_dim", 80)
    is_whisper = config.model_type == "whisper"
    sound = random(2, 4000) if name == "input_values" else random(2, bins, 32) if is_whisper else random(2, 64, bins)
    length = sound.shape[-1 if is_whisper else 1]
    inputs = {
        name: sound,
        "attention_mask": (torch.arange(length) < torch.tensor([[length * 2 // 3], [length]])).long(),
    }
    if config.is_encoder_decoder:
        decode = partial(forward, decoder_input_ids=IDS[:, :5])
        return {
            "plain": partial(decode, **{name: sound}),
            "right": partial(decode, **inputs),
            "generation": partial(generate, **inputs),
        }
    # The first frames are no padding in either row.
    return {"plain": partial(forward, **{name: sound}), "right": lambda model: forward(model, **inputs)[:, :3]}


def runs(function):
    try:
        function()
    except Exception:
        return False
    return True


BY_KIND = {each.__name__: each for each in (causal, encoder, seq2seq, vlm, audio, vision)}
