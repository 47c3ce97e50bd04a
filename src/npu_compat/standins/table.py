"""The packages that the layer supplies. Each row has a folder of its name beside this file.

The catalog, the scan and the doctor read this table. So does the start-up hook of every child process, which is why
this file imports nothing.
"""


class StandIn:
    def __init__(
        self,
        package: str,
        version: str,
        has: str,
        *,
        video: bool = False,
        loads_in: str = "",
        distribution: str = "",
        cuda_sign: str = "",
        is_triton: bool = False,
        yields_to: tuple[str, ...] = (),
        extensions: tuple[str, ...] = (),
        unlisted_for: tuple[str, ...] = (),
    ) -> None:
        self.package = package
        self.distribution = distribution or package.replace("_", "-")
        """The name for pip, and of the patch."""
        self.version = version
        """The release that the stand-in claims to be. Callers choose their route by it."""
        self.has = has
        """What is supplied, for the message about a name that is not."""
        self.video = video
        """A video stand-in needs PyAV and yields to a real library that works. The others' real library needs CUDA."""
        self.loads_in = loads_in or package
        """The module whose import shows whether the real library's native code loads."""
        self.cuda_sign = cuda_sign
        """A pattern in the CUDA package's source. With one, a copy that lacks it or knows torch_npu is left alone."""
        self.is_triton = is_triton
        """The real package's Ascend kernels are written in Triton, so they run only with triton-ascend."""
        self.yields_to = yields_to
        """Packages that supply this name in their own way. If one is installed, the stand-in stays away."""
        self.extensions = extensions
        """Top-level modules that the real package compiles. They are in the stand-in's `extensions` folder."""
        self.unlisted_for = unlisted_for
        """Packages that find no metadata of it, since they would take it as a promise of FP8 or the like."""


_HUAWEIS_MEGATRON = ("mindspeed", "megatron_adaptor")

_ROWS = (
    StandIn(
        "flash_attn",
        "2.8.3",
        "the seven attention functions and their separate passes, bert_padding, layers.rotary, the RMS and layer "
        "norms, swiglu, the cross-entropy loss and utils.distributed",
    ),
    StandIn(
        "xformers",
        "0.0.32",
        "ops.memory_efficient_attention with its tensor, causal and block-diagonal biases, unbind, SwiGLU, "
        "scaled_index_add and index_select_cat",
    ),
    StandIn(
        "transformer_engine",
        "2.9.0",
        "Linear, LayerNormLinear, LayerNormMLP, GroupedLinear, the two norms, DotProductAttention, the rotary "
        "embedding, the permutations of tokens, the parallel cross-entropy, checkpoint and the fused optimizers, all "
        "without FP8",
        cuda_sign=r"libtransformer_engine|transformer_engine_(torch|extensions|cu\d+)",
        yields_to=_HUAWEIS_MEGATRON,
        extensions=("transformer_engine_torch",),
        unlisted_for=("accelerate", "lightning_utilities"),
    ),
    StandIn(
        "apex",
        "0.1",
        "FusedAdam, FusedSGD, the fused layer and RMS norms, multi_tensor_applier with amp_C's l2norm, scale and adam, "
        "and the weight-gradient and softmax extensions that Megatron imports",
        cuda_sign=r"\bamp_C\b|fused_layer_norm_cuda",
        yields_to=_HUAWEIS_MEGATRON,
        extensions=(
            "amp_C",
            "fused_weight_gradient_mlp_cuda",
            "scaled_masked_softmax_cuda",
            "scaled_softmax_cuda",
            "scaled_upper_triang_masked_softmax_cuda",
        ),
    ),
    StandIn("grouped_gemm", "1.1.4", "ops.gmm, ops.permute and ops.unpermute", cuda_sign="grouped_gemm_backend"),
    StandIn(
        "fla",
        "0.5.2",
        "the chunked and recurrent forms of the gated delta rule and KDA, KDA's gate, the short convolution, the "
        "gated norms and l2norm",
        distribution="flash-linear-attention",
        cuda_sign=r"import triton",
        is_triton=True,
    ),
    StandIn(
        "causal_conv1d",
        "1.6.1",
        "causal_conv1d_fn, causal_conv1d_update and causal_conv1d_varlen_states",
        cuda_sign=r"causal_conv1d_cuda",
    ),
    StandIn(
        "mamba_ssm",
        "2.3.2",
        "selective_scan_fn, mamba_inner_fn, selective_state_update, mamba_chunk_scan_combined, "
        "mamba_split_conv1d_scan_combined and the gated norms, but no whole layer or model",
        cuda_sign=r"selective_scan_cuda|import triton",
    ),
    StandIn(
        "torchcodec",
        "0.8.1",
        "the decoders, samplers and transforms, and the audio encoder",
        video=True,
        loads_in="torchcodec.decoders",
    ),
    StandIn("decord", "0.6.0", "VideoReader and the bridges", video=True),
)
STAND_INS = {row.package: row for row in _ROWS}
