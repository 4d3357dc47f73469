"""A device without hardware. Its tensors wrap the CPU's and refuse to mix with them, as CUDA's do.

Registering it changes the whole process, so it runs as a script.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("elsewhere")
torch.autograd.set_multithreading_enabled(False)
torch.elsewhere.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE, aten = torch.device("elsewhere:0"), torch.ops.aten
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # take indices from the CPU


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        shape = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **shape)
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"Elsewhere({self.inner})"

    def __deepcopy__(self, memo):
        twin = Elsewhere(self.inner.clone())
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, *args, **kwargs or {})


def run(op, *args, **kwargs):
    judged = (args[0], *args[2:]) if op.overloadpacket in INDEXING else (args, kwargs)
    strays = [x for x in tree_leaves(judged) if torch.is_tensor(x) and not isinstance(x, Elsewhere) and x.dim()]
    if strays and op.overloadpacket not in COPIES:
        raise RuntimeError(f"{op} got tensors on two devices")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} got the CPU's generator on another device")
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    inner_args, inner_kwargs = tree_map_only(Elsewhere, lambda x: x.inner, (args, kwargs))
    result = op(*inner_args, **inner_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    if op._schema.is_mutable:
        return None if result is None else kwargs.get("out", args[0])
    if not stays:
        return result
    result = tree_map_only(torch.Tensor, Elsewhere, result)
    return return_and_correct_aliasing(op, args, kwargs, result) if op.is_view else result


class Construction(torch.overrides.TorchFunctionMode):
    """`torch.tensor` copies to a device without asking its back end in Python."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.tensor and (device := (kwargs or {}).get("device")):
            return function(*args, **kwargs | {"device": "cpu"}).to(device)
        return function(*args, **kwargs or {})


class Arrival(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        arrives = (kwargs or {}).get("device") and kwargs["device"].type == DEVICE.type
        return run(op, *args, **kwargs) if arrives else op(*args, **kwargs or {})
