"""The kinds of formula that are fused, and which of them are switched on."""

NORM, ROTARY, GATED_MLP = "norm", "rotary", "gated MLP"
ENABLED: dict[str, bool] = {}
