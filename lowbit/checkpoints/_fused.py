"""Which weights an engine multiplies by as one matrix, and so reads with one global scale.

vLLM joins the rows of q_proj, k_proj and v_proj, and keeps only the largest of their three global
scales. That is right only if the three are equal.

>>> fused_groups(["attn.q_proj.weight", "attn.o_proj.weight", "attn.k_proj.weight"])
[['attn.q_proj.weight', 'attn.k_proj.weight'], ['attn.o_proj.weight']]
>>> fused_groups(["experts.0.w1.weight", "experts.0.w2.weight", "experts.1.w3.weight"])
[['experts.0.w1.weight', 'experts.1.w3.weight'], ['experts.0.w2.weight']]
"""

from __future__ import annotations

import re
from collections.abc import Iterable

# The layers of each row are fused where they have one parent.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
# These are fused in a few models. A shared scale does no harm in the others.
_AT_TIMES = (
    ("q_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj", "output_gate_proj", "q_a_proj"),
    ("wq", "weights_proj"),
    ("wq_a", "wkv", "wgate"),
    ("gate_proj", "dense_h_to_4h"),
    ("key_proj", "value_proj"),
    ("query_net", "key_net", "value_net"),
    ("linear_q", "linear_k", "linear_v"),
    ("fc1", "fc3"),
)
_FIRST_SIBLING = {name: row[0] for row in _SIBLINGS for name in row}
_FIRST_AT_TIMES = {name: row[0] for row in _AT_TIMES for name in row}
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)(expert_)?\d+(?=\.)")
_ENDING = re.compile(r"(\.base_layer)?\.(weight|kernel)$")


def fused_groups(names: Iterable[str], surely: bool = False) -> list[list[str]]:
    """Each name is in one group, which may hold no other. Names are of weights or of layers.

    With `surely`, layers that only a few models fuse stay apart.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        parent, _, layer = _EXPERT_NUMBER.sub("*", _ENDING.sub("", name)).rpartition(".")
        first = _FIRST_SIBLING.get(layer, layer)
        first = first if surely else _FIRST_AT_TIMES.get(first, first)
        groups.setdefault((parent, first), []).append(name)
    return list(groups.values())
