"""What the PyTorch frameworks have in common: names in a state_dict, and checks on a model's modules."""

from typing import Any

from torch import nn

from dinexport.importers.recipe import PLAIN_ACTIVATIONS, Activation, Dense, Norm
from dinexport.readers.pickles import Inert, class_name, named_modules, origin_of
from dinserve.errors import ExportError

BATCH_NORM_EPS = 1e-5
_TORCH_LAYERS = {
    *PLAIN_ACTIVATIONS, "BatchNorm1d", "Dropout", "Embedding", "Linear", "ModuleDict", "ModuleList", "PReLU",
    "Sequential",
}  # fmt: skip
_WRAPPERS = {"DataParallel": "module", "DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}


def batch_norm(prefix: str, eps: float = BATCH_NORM_EPS, affine: bool = True) -> Norm:
    learnt = {"scale": f"{prefix}.weight", "shift": f"{prefix}.bias"} if affine else {}
    return Norm(mean=f"{prefix}.running_mean", variance=f"{prefix}.running_var", eps=eps, **learnt)


def linear(prefix: str, units: int = 1, norm: Norm | None = None, activation: Activation | str = "linear") -> Dense:
    return Dense(weight=f"{prefix}.weight", bias=f"{prefix}.bias", units=units, batch_norm=norm, activation=activation)


def torch_activation(name: str, prefix: str) -> Activation:
    """One of torch's own, made without arguments."""
    return Activation(kind=name, alpha=f"{prefix}.weight" if name.lower() == "prelu" else None)


def unwrapped(model: Any) -> Any:
    while attribute := _WRAPPERS.get(class_name(model)):
        model = getattr(model, attribute)
    return model


def is_a(model: Any, origin: str) -> bool:
    """A live subclass counts, since its scores can be compared. An inert one could compute anything."""
    return origin in [origin_of(model), *(f"{kind.__module__}.{kind.__qualname__}" for kind in type(model).__mro__)]


def common_class(modules: Any, what: str) -> str:
    if len(names := {class_name(unwrapped(each)) for each in modules}) > 1:
        raise ExportError(f"{what} mixes the activations {', '.join(sorted(names))}, as the framework never does")
    return names.pop() if names else "Identity"


def check_unaltered(model: Any, package: str, dice_eps: float) -> None:
    """An inert model can't be asked for its scores, so it must be made of nothing but the framework's stock parts."""
    if not isinstance(model, Inert):
        return
    for path, module in named_modules(model):
        origin, name, where = origin_of(module), class_name(module), path or "the model"
        from_torch = origin.startswith("torch.nn.") and name in _TORCH_LAYERS
        if path and not from_torch and not origin.startswith(f"{package}."):
            raise ExportError(f"{where} is a custom layer, {origin}, which can't be reproduced")
        if module._forward_hooks or module._forward_pre_hooks or "forward" in module.state:
            raise ExportError(f"{where} has a hook or a forward of its own, which can't be reproduced")
        settings: dict[str, Any] = {}
        if name == "BatchNorm1d":
            settings = {"eps": dice_eps if path.endswith(".bn") else BATCH_NORM_EPS}
        elif name == "Embedding":
            settings = {"max_norm": None}
        elif from_torch and name in PLAIN_ACTIVATIONS and name != "Softmax":
            settings = {key: value for key, value in vars(getattr(nn, name)()).items() if key[0] != "_"}
        elif name == "Dice" and "epsilon" in module.state:
            settings = {"epsilon": dice_eps}
        for key in settings.keys() - {"training", "inplace"}:
            if (value := getattr(module, key, settings[key])) != settings[key]:
                raise ExportError(f"{where} has {key}={value!r}, and the framework builds it with {settings[key]!r}")
