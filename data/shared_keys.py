"""The keys that every section of a config holds: what it expects of its data set."""

from dataclasses import dataclass, replace
from typing import Any

from data.spec import AV1, SPECS, Spec
from utils.settings import Positive, Settings, Width


@dataclass(frozen=True)
class SharedKeys(Settings):
    """The `g_` keys. A config that leaves one out is taken to be for Argoverse 1."""

    g_num_modes: Width = AV1.modes
    g_obs_len: Width = AV1.obs_len
    g_pred_len: Width = AV1.pred_len
    g_step_s: Positive = AV1.step_s
    g_ranks: tuple[Width, ...] = ()  # these two say what the scorer asks of a model's modes, as in a `Spec`
    g_by_mean_error: bool = False

    def spec(self, name: str, known: Spec | None = None) -> Spec:
        """Return the data set of this name, with these steps. One that is neither shipped nor `known` has no more."""
        steps: dict[str, Any] = {"step_s": self.g_step_s, "obs_len": self.g_obs_len, "pred_len": self.g_pred_len}
        whole = known if known is not None and known.name == name else SPECS.get(name)
        return replace(whole, **steps) if whole else Spec(name, **steps)


def shared_keys(spec: Spec) -> dict[str, Any]:
    """Return the `shared` keys of a config for this data set."""
    keys = {"g_num_modes": spec.modes, "g_obs_len": spec.obs_len, "g_pred_len": spec.pred_len, "g_step_s": spec.step_s}
    of_list = {"g_ranks": list(spec.ranks), "g_by_mean_error": spec.by_mean_error}
    return keys | (of_list if spec.ranks or spec.by_mean_error else {})
