import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def largest_tensor(work):
    """The most elements in any tensor that an operator returns, in backward too."""
    sizes = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            sizes.extend(
                each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)
            )
            return result

    with Watch():
        work()
    return max(sizes)
