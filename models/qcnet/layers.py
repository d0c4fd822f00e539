"""QCNet's layer of gated attention."""

import torch
from torch import Tensor, nn

from models.attention import KeysAndValues, attend_along
from models.dropout import Dropout
from models.edges import Edges
from models.layers import run_part
from models.qcnet.settings import QcnetSettings

_FEED_FORWARD_RATIO = 4


class AttentionLayer(nn.Module):
    """Receivers attend to their senders and edges. A gate mixes what they hear with what they had."""

    def __init__(self, settings: QcnetSettings, among_peers: bool = False, reads_edges: bool = True) -> None:
        """`among_peers`: the receivers are the first of the senders, and share their norm."""
        super().__init__()
        width, inner = settings.hidden_dim, settings.num_heads * settings.head_dim
        self.heads, self.dropout = settings.num_heads, settings.dropout
        self.among_peers, self.reads_edges, self.recompute = among_peers, reads_edges, settings.recompute
        self.to_q = nn.Linear(width, inner)
        self.to_k = nn.Linear(width, inner, bias=False)
        self.to_v = nn.Linear(width, inner)
        if reads_edges:
            self.to_k_r = nn.Linear(width, inner, bias=False)
            self.to_v_r = nn.Linear(width, inner)
            self.attn_prenorm_r = nn.LayerNorm(width)
        self.to_s = nn.Linear(width, inner)
        self.to_g = nn.Linear(inner + width, inner)
        self.to_out = nn.Linear(inner, width)
        hidden = _FEED_FORWARD_RATIO * width
        self.ff_mlp = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(inplace=True), Dropout(settings.dropout), nn.Linear(hidden, width)
        )
        self.attn_prenorm_x_src = nn.LayerNorm(width)
        self.attn_prenorm_x_dst = self.attn_prenorm_x_src if among_peers else nn.LayerNorm(width)
        self.attn_postnorm = nn.LayerNorm(width)
        self.ff_prenorm = nn.LayerNorm(width)
        self.ff_postnorm = nn.LayerNorm(width)

    def forward(self, x: Tensor, senders: Tensor, edges: Edges, queries: int = 1) -> Tensor:
        """x: [receivers × queries, width]; senders: [senders, width]. A receiver's queries all read the same edges."""
        return run_part(self.recompute, self._update, x, senders, edges, queries)

    def _update(self, x: Tensor, senders: Tensor, edges: Edges, queries: int) -> Tensor:
        senders = self.attn_prenorm_x_src(senders)
        own = senders[: len(x)] if self.among_peers else self.attn_prenorm_x_dst(x)
        query = self.to_q(own).unflatten(1, (self.heads, -1)).unflatten(0, (len(x) // queries, queries))
        dropout = self.dropout if self.training else 0.0
        heard = attend_along(edges, query, senders, self._maps(), dropout).flatten(0, 1)
        return self.mix(x, own, heard)

    def mix(self, x: Tensor, own: Tensor, heard: Tensor) -> Tensor:
        gate = self.to_g(torch.cat([heard, own], 1)).sigmoid()
        x = x + self.attn_postnorm(self.to_out(heard.lerp(self.to_s(own), gate)))
        return x + self.ff_postnorm(self.ff_mlp(self.ff_prenorm(x)))

    def _maps(self) -> KeysAndValues:
        """The edges come normalised, so the scale and the shift of this layer's own norm move into its maps."""
        if not self.reads_edges:
            return KeysAndValues(self.to_k.weight, self.to_v.weight, self.to_v.bias)
        scale, shift = self.attn_prenorm_r.weight, self.attn_prenorm_r.bias
        return KeysAndValues(
            key_weight=torch.cat([self.to_k_r.weight * scale, self.to_k.weight], 1),
            value_weight=torch.cat([self.to_v_r.weight * scale, self.to_v.weight], 1),
            value_bias=self.to_v_r(shift) + self.to_v.bias,
        )


def attention_layers(count: int, settings: QcnetSettings, among_peers: bool = False) -> nn.ModuleList:
    return nn.ModuleList(AttentionLayer(settings, among_peers) for _ in range(count))
