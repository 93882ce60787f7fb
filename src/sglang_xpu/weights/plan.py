"""Works out the quantisation scheme of each of a model's modules.

The checkpoint's tensor names tell whether a module is quantised, and its quantization_config tells how.
"""

import collections
import re
from collections.abc import Iterable, Iterator

from sglang_xpu.weights.stored import QUANTISED_SUFFIXES, Scheme, split

# SGLang's merged layers, and the checkpoint's modules that each one concatenates.
MERGED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
TOWERS = re.compile("visual|vision|audio|projector")  # a multimodal model's image and audio encoders
# These linear layers stay in 16 bits, unless the checkpoint's tensors show that they are quantised.
KEEP_IN_16_BITS = re.compile(rf"\b(gate|router|shared_expert_gate|in_proj_[ab]|conv1d|lm_head)\b|{TOWERS.pattern}")

Schemes = list[Scheme | None]


def _key(name: str) -> str:
    """Returns a module's name without the wrapper modules, on which checkpoints and engines disagree."""
    return ".".join(word for word in name.split(".") if word not in ("model", "language_model", "moe"))


class Plan:
    """Rules that give each module a scheme. A scheme of None means that the module stays in 16 bits."""

    def __init__(self, default: Scheme | None) -> None:
        self.default = default
        self._named: dict[str, Scheme | None] = {}
        self._patterns: list[tuple[re.Pattern[str], Scheme | None]] = []
        # Maps a module's key to its name in the checkpoint, and to whether it is quantised there.
        self._stored: dict[str, tuple[str, bool]] = {}
        self._experts: dict[str, list[str]] = collections.defaultdict(list)  # the keys under each "<...>.experts"

    @property
    def rounds(self) -> bool:
        """Whether the checkpoint has 16-bit weights, which are quantised as they load."""
        return self.default is not None and self.default.packing is None

    def add(self, name: str, scheme: Scheme | None) -> None:
        """Adds a rule. `name` is consecutive parts of a module's dotted name, or a regex. `_rules` ranks them."""
        if re.fullmatch(r"[\w.-]+", name):
            self._named.setdefault(_key(name.strip(".")), scheme)
        else:  # a wildcard at the start would only slow the search
            self._patterns.append((re.compile(re.sub(r"^\.?\*\??", "", name)), scheme))

    def read_tensor_names(self, tensors: Iterable[str]) -> None:
        """Records which modules are quantised, from tensor names. The config's skip lists are less reliable."""
        found = list(map(split, tensors))
        quantised = {module for module, suffix in found if suffix in QUANTISED_SUFFIXES}
        self._stored = {_key(module): (module, module in quantised) for module, _ in found}
        for key in self._stored:
            block, inside, _ = key.partition(".experts.")
            if inside:
                self._experts[f"{block}.experts"].append(key)

    def _rules(self, name: str) -> Iterator[Scheme | None]:
        """Yields each matching rule's scheme: names, longest first, then regexes in order, then the default."""
        words = _key(name).split(".")
        for length in range(len(words), 0, -1):
            for first in range(len(words) - length + 1):
                run = ".".join(words[first : first + length])
                # A rule that starts at "layers" must not match a draft model's layers, such as mtp.layers.0.
                if run in self._named and not (first and words[first] == "layers"):
                    yield self._named[run]
        yield from (scheme for pattern, scheme in self._patterns if pattern.search(name))
        yield self.default

    def of_stored(self, name: str) -> Scheme | None:
        """Returns the scheme of a module that is stored quantised, ignoring any rule that says it is 16-bit."""
        return next(filter(None, self._rules(name)), None)

    def if_stored(self, name: str) -> Scheme | None:
        """Returns a module's scheme if the checkpoint's tensors show that it is quantised, and otherwise None."""
        known = self._stored.get(_key(name))
        return self.of_stored(known[0]) if known and known[1] else None

    def of_module(self, name: str) -> Scheme | None:
        """Returns a module's scheme. The checkpoint's tensors decide whether it is quantised, if they include it."""
        if _key(name) in self._stored:
            return self.if_stored(name)
        return None if KEEP_IN_16_BITS.search(name) else next(self._rules(name))

    def modules(self, layer: str) -> list[str]:
        """Returns the names of the checkpoint's modules that SGLang merges into the linear layer `layer`."""
        parent, dot, last = layer.rpartition(".")
        return [layer] if _key(layer) in self._stored else [parent + dot + part for part in MERGED.get(last, [last])]

    def of_layer(self, layer: str) -> Schemes:
        """Returns a scheme for each of the layer's `modules`."""
        return list(map(self.of_module, self.modules(layer)))

    def of_experts(self, layer: str) -> tuple[Schemes, Schemes]:
        """Returns the schemes of a layer's expert gate and up projections, and those of its down projections."""
        gate_up: Schemes = []
        down: Schemes = []
        for name in self._experts.get(_key(layer), ()):
            (down if name.endswith((".down_proj", ".w2")) else gate_up).append(self.of_module(name))
        return gate_up or self.of_layer(f"{layer}.0.gate_up_proj"), down or self.of_layer(f"{layer}.0.down_proj")
