"""The hooks that can stay on in a real run: they see no operation, and compiled code stays so."""

import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any, Protocol

import torch
import wrapt
from torch import Tensor, nn

from trainvet.loop.graph import next_node_number
from trainvet.loop.hooks.loading import LoadingHooks, LoadingListener
from trainvet.loop.hooks.patcher import Patcher
from trainvet.loop.hooks.stepping import SteppingHooks, SteppingListener
from trainvet.loop.tensors import tensors_in

_dispatch_modes = torch._C._len_torch_dispatch_stack
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


class ModelListener(Protocol):
    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A module is called from outside any other."""

    def after_call(self, nodes: range) -> None:
        """`nodes` has the sequence numbers of the autograd nodes that the call has made."""

    def after_mode_change(self, module: nn.Module) -> None:
        """The script has called its `train` or `eval`."""

    def before_using_gradients(self) -> None: ...
    def before_save(self) -> None: ...


class LightHooks(Patcher):
    """The hooks of `watch`. They follow one thread's loop, and only the loaders of others."""

    _trainer: threading.Thread | None = None  # the thread that runs the backward passes
    _trainer_id = 0

    def install(
        self,
        loading: LoadingListener,
        models: ModelListener,
        stepping: SteppingListener,
        warn: Callable[[str], None],
    ) -> None:
        self._models, self._warn = models, warn
        LoadingHooks(self, loading).install()
        SteppingHooks(self, stepping).install()
        self.patch(torch, "save", self._save)
        self.patch(torch.amp.GradScaler, "unscale_", self._unscale)
        self.patch(torch.autograd, "backward", self._backward, even_if_paused=True)
        self.patch(nn.Module, "train", self._train)
        self._patch_modules()
        self._patch_safetensors()

    @property
    def is_paused(self) -> bool:
        if self.thread.is_paused or self.is_in_backward:
            return True
        if threading.get_ident() != self._trainer_id and self._is_trainer_alive():
            return True
        # The compiler and memory estimators run code on fake tensors, which have no values.
        return bool(_dispatch_modes()) and torch._C._get_dispatch_mode(_FAKE_MODE) is not None

    def _is_trainer_alive(self) -> bool:
        return self._trainer is not None and self._trainer.is_alive()

    def _backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        # Within a backward pass, autograd's own threads may start others.
        is_other_thread = threading.get_ident() != self._trainer_id
        if is_other_thread and not (self.thread.is_paused or self.is_in_backward):
            if self._is_trainer_alive():
                self.tell(self._warn, "several threads train, and only the first is watched")
                self.thread.is_paused = True
            else:
                self._trainer, self._trainer_id = threading.current_thread(), threading.get_ident()
        root = args[0] if args and type(args[0]) is Tensor else next(tensors_in(args[:1]), None)
        if root is not None and root.is_meta:  # as when FLOPs are counted
            self.unobserved(backward, *args, **kwargs)
        else:
            backward(*args, **kwargs)

    def _patch_modules(self) -> None:
        """Patch `Module.__call__` by hand: `patch` is too slow for each layer.

        `Module.compile` compiles `_call_impl`, so that must stay torch's own.
        """
        original = nn.Module.__call__
        is_torchs = original is getattr(nn.Module, "_wrapped_call_impl", None)
        thread, is_in_dynamo = self.thread, torch.compiler.is_dynamo_compiling

        def _wrapped_call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_in_dynamo():
                return original(module, *args, **kwargs)
            if thread.is_in_module:
                if is_torchs and module._compiled_call_impl is None:  # which saves a call
                    return module._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]
                return original(module, *args, **kwargs)
            if torch.compiler.is_compiling() or self.is_paused:
                return original(module, *args, **kwargs)
            self.tell(self._before_call, module, args, kwargs)
            thread.is_in_module, first_node = True, next_node_number()
            try:
                return original(module, *args, **kwargs)
            finally:
                thread.is_in_module = False
                self.tell(self._models.after_call, range(first_node, next_node_number()))

        nn.Module.__call__ = _wrapped_call_impl  # type: ignore[method-assign]
        self.undo.callback(setattr, nn.Module, "__call__", original)

    def _patch_safetensors(self) -> None:
        """Scripts import `save_file` by name, so the function that it calls is patched."""
        owner = [self]  # An import hook cannot be removed, so it is emptied.
        self.undo.callback(owner.clear)

        def on_import(module: ModuleType) -> None:
            if owner and hasattr(module, "serialize_file"):
                owner[0].patch(module, "serialize_file", owner[0]._save)

        wrapt.register_post_import_hook(on_import, "safetensors.torch")

    def _before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Tell of a call, except under DataParallel, an export or vmap, which use other tensors."""
        is_transformed = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
        if not (is_transformed or "_is_replica" in vars(module)):
            self._models.before_call(module, args, kwargs)

    def _train(
        self, train: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = self.unobserved(train, module, *args, **kwargs)  # It calls each child's.
        self.tell(self._models.after_mode_change, module)
        return result

    def _unscale(self, unscale: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.tell(self._models.before_using_gradients)
        unscale(*args, **kwargs)

    def _save(self, save: Callable[..., None], /, obj: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(obj, Mapping | list | tuple | nn.Module):  # Pickling a tensor calls it too.
            self.tell(self._models.before_save)
        self.unobserved(save, obj, *args, **kwargs)


def _hide_from_compiler(dynamo: ModuleType) -> None:
    """Have torch.compile skip the hooks, which it would compile between two graphs."""
    for kind in (Patcher, LightHooks, LoadingHooks, SteppingHooks):
        for member in vars(kind).values():
            if code := getattr(getattr(member, "fget", member), "__code__", None):
                for inner in _codes_in(code):
                    dynamo.skip_code(inner)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


wrapt.register_post_import_hook(_hide_from_compiler, "torch._dynamo.eval_frame")
