"""Whether a kernel may replace some methods: only while nothing has overridden or hooked them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import nn
from torch.nn.modules import module as modules

Method = TypeVar("Method", bound=Callable[..., Any])


def replaceable(method: Method) -> Method:
    """The object's `kernels` have a method of this name, which is called instead while they are `usable`."""
    name = method.__name__

    @wraps(method)
    def call(owner: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner.kernels, name)(*args, **kwargs) if owner.kernels.usable else method(owner, *args, **kwargs)

    return cast(Method, call)


def unchanged(instance: object, original: type, *methods: str) -> bool:
    """Whether these methods of `instance` are still `original`'s own: not overridden, patched or hooked."""
    if not isinstance(instance, original) or (isinstance(instance, nn.Module) and hooked(instance)):
        return False
    package = original.__module__.partition(".")[0]
    for name in methods:
        method = getattr(original, name)
        if name in vars(instance) or getattr(type(instance), name) is not method:
            return False
        if getattr(method, "__module__", "").partition(".")[0] not in (package, "torch"):
            return False
    return True


def hooked(module: nn.Module) -> bool:
    """Whether calling `module` does more than its `forward`."""
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(own) or bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)
