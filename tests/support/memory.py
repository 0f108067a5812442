"""Find the largest tensor that a computation creates."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def largest_tensor(work):
    """Call `work()`, and return the most elements in any tensor that a torch operator returned.

    The operators of a backward pass count too.
    """
    sizes = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            sizes.extend(
                leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)
            )
            return result

    with Watch():
        work()
    return max(sizes)
