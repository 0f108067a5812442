"""Fused kernels that are written as plain torch functions and compiled by `torch.compile`.

A function with the `fused` decorator is an ordinary function, except within `fusing()`. There, its
forward pass is one compiled graph, and so is its backward pass, which torch derives from the same
function. The backward pass keeps only the function's inputs, and computes the rest again. It adds
a parameter's gradient straight to the buffer of Megatron's DDP, if the parameter has one.

Each graph is compiled once for any number of tokens. All other sizes are constants in it.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A function is compiled again for each dtype and width that it meets. Past this many compilations
# of one function, torch raises an error.
RECOMPILE_LIMIT = 64
# torch would decide on mixed-order reductions by the number of tokens, and so compile repeatedly.
COMPILER_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}

_is_fusing = False


@contextlib.contextmanager
def fusing(enabled: bool = True) -> Iterator[None]:
    """Run the `fused` functions that are called in this block as compiled kernels.

    The setting applies to all threads, so that it also holds where autograd recomputes a layer.

    Args:
        enabled: With False, the functions run uncompiled, even inside an enclosing `fusing()`.
    """
    global _is_fusing
    was_fusing = _is_fusing
    _is_fusing = enabled
    try:
        yield
    finally:
        _is_fusing = was_fusing


def is_fusing() -> bool:
    """Return whether `fused` functions currently run as compiled kernels. See `fusing`."""
    return _is_fusing


def empty_gradient(weight: Tensor) -> Tensor:
    """Return a sparse zero gradient for `weight`, which takes no memory.

    A backward pass that has already added the real gradient to `weight.main_grad` returns this.
    Megatron's DDP reduces a parameter's buffer only after autograd has delivered some gradient.
    """
    return torch.zeros_like(weight, layout=torch.sparse_coo)


def fused(
    token_arguments: int,
    unfused: Callable[..., Any] | None = None,
    is_linear: bool = False,
    is_narrow: bool = False,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that makes a function of tensors a compiled kernel within `fusing()`.

    The function returns a tensor or a tuple of tensors. Its arguments are passed by position, and
    are tensors, None, or constants such as an epsilon.

    Args:
        token_arguments: The number of leading arguments whose first dimension is the tokens.
        unfused: The function to call outside `fusing()`, if the decorated one would be slow or
            save too much for the backward pass. It must compute the same values.
        is_linear: Whether the function is linear in its first argument, while no other argument
            gets a gradient. That argument is then not saved for the backward pass.
        is_narrow: Whether each token has only a few elements. A sum over all tokens then runs as
            one kernel, which is faster than the two that would spread it over the GPU.

    Example:
        @fused(token_arguments=2)
        def gated(values, gate):
            return values * gate.sigmoid()
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        plain: Callable[..., Any] = function
        options = COMPILER_OPTIONS | ({"split_reductions": False} if is_narrow else {})
        kernel = _Kernel(function, token_arguments, is_linear, options)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling():  # it becomes a part of the calling kernel
                return plain(*arguments)
            # torch would compile separate graphs for no token and for one token.
            if not _is_fusing or arguments[0].shape[0] < 2:
                return (unfused or plain)(*arguments)
            if not torch.is_grad_enabled():
                return kernel.forward(arguments)
            return _FusedOperation.apply(kernel, *arguments)

        return cast(Callable[Arguments, Result], call)

    return decorate


class _Kernel:
    """The compiled forward and backward passes of one function."""

    def __init__(
        self,
        function: Callable[..., Any],
        token_arguments: int,
        is_linear: bool,
        options: dict[str, Any],
    ) -> None:
        self._options = options
        self.is_linear = is_linear
        self._function = function
        self._token_arguments = token_arguments

    def forward(self, arguments: Sequence[Any]) -> Any:
        """Return the function's outputs for these arguments, without recording a gradient."""
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            return self._compiled_forward(*self._prepared(arguments))

    def backward(
        self,
        arguments: Sequence[Any],
        totals: dict[int, Tensor | None],
        gradients: Sequence[Tensor],
    ) -> dict[int, Tensor]:
        """Recompute the function, and backpropagate through it to some of its arguments.

        Args:
            arguments: The arguments of the forward pass.
            totals: For the position of each argument that needs a gradient, the buffer to which
                that gradient is added, or None if it is to be returned.
            gradients: The gradients of the floating-point outputs.

        Returns:
            The gradients of the arguments that have no buffer, by position.
        """
        gradients = tuple(_with_any_length(gradient.contiguous()) for gradient in gradients)
        totals = {
            position: None if total is None else total.detach()
            for position, total in totals.items()
        }
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            return self._compiled_backward(self._prepared(arguments), totals, gradients)

    def _prepared(self, arguments: Sequence[Any]) -> list[Any]:
        """Detach the tensors, so that one graph serves passes with and without a gradient."""
        prepared = list(arguments)
        for position, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                has_tokens = position < self._token_arguments
                prepared[position] = _with_any_length(argument) if has_tokens else argument.detach()
        return prepared

    @functools.cached_property
    def _compiled_forward(self) -> Callable[..., Any]:
        return self._compile(self._function)

    @functools.cached_property
    def _compiled_backward(self) -> Callable[..., Any]:
        function = self._function

        def backward(arguments: list[Any], totals: dict[int, Any], gradients: Any) -> Any:
            def differentiable_outputs(*tensors: Tensor) -> tuple[Tensor, ...]:
                replaced = list(arguments)
                for position, tensor in zip(totals, tensors, strict=True):
                    replaced[position] = tensor
                outputs = _as_tuple(function(*replaced))
                return tuple(output for output in outputs if output.is_floating_point())

            inputs = [arguments[position] for position in totals]
            input_gradients = torch.func.vjp(differentiable_outputs, *inputs)[1](gradients)
            returned = {}
            for position, gradient in zip(totals, input_gradients, strict=True):
                if totals[position] is None:
                    returned[position] = gradient
                else:
                    totals[position].add_(gradient)
            return returned

        # torch keeps its graphs by code object, so each kernel's backward pass needs its own.
        code = backward.__code__.replace(co_name=f"{function.__name__}_backward")
        return self._compile(types.FunctionType(code, globals(), closure=backward.__closure__))

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, fullgraph=True, dynamic=False, options=self._options)


class _FusedOperation(torch.autograd.Function):
    """The autograd node of a `_Kernel`, which saves only the kernel's inputs."""

    @staticmethod
    def forward(ctx: Any, kernel: _Kernel, *arguments: Any) -> Any:
        ctx.kernel = kernel
        ctx.constants = [None if isinstance(value, Tensor) else value for value in arguments]
        ctx.totals = {
            position: getattr(argument, "main_grad", None)
            for position, argument in enumerate(arguments)
            if ctx.needs_input_grad[1 + position]
        }
        tensors: list[Any] = [value if isinstance(value, Tensor) else None for value in arguments]
        if kernel.is_linear:  # The backward pass needs only the shape of the first argument.
            tensors[0] = tensors[0].new_empty(()).expand_as(tensors[0])
        ctx.save_for_backward(*tensors)
        outputs = kernel.forward(arguments)
        ctx.has_gradient = [output.is_floating_point() for output in _as_tuple(outputs)]
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [
            constant if tensor is None else tensor
            for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        output_gradients = list(itertools.compress(gradients, ctx.has_gradient))
        input_gradients = ctx.kernel.backward(arguments, ctx.totals, output_gradients)
        for position in ctx.totals.keys() - input_gradients.keys():
            input_gradients[position] = empty_gradient(arguments[position])
        return None, *map(input_gradients.get, range(len(arguments)))


def _with_any_length(tensor: Tensor) -> Tensor:
    """Return an alias of the tensor whose first dimension the compiler treats as a variable."""
    # The view resets the strides of dimensions of size 1. Different strides would compile again.
    alias = tensor.view(tensor.shape).detach()
    torch._dynamo.maybe_mark_dynamic(alias, 0)
    return alias


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
