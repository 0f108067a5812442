"""Fused kernels that are written as plain torch functions and compiled by `torch.compile`.

A function with the `fused` decorator is an ordinary function, except within `fusing()`. There, its
forward pass is one compiled graph, and so is its backward pass, which torch derives from the same
function. The backward pass keeps only the function's inputs, and computes the rest again. It adds
a parameter's gradient straight to the buffer of Megatron's DDP, if the parameter has one.

Each graph is compiled once for any number of tokens. All other sizes are constants in it.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# One function is compiled for each dtype and width that it meets. Past this count, torch fails.
RECOMPILE_LIMIT = 64
# torch would pick this kind of reduction by the number of tokens, and so compile again.
COMPILER_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}

_is_fusing = False


@contextlib.contextmanager
def fusing(enabled: bool = True) -> Iterator[None]:
    """Compile the `fused` functions that are called in this block, on autograd's thread too."""
    global _is_fusing
    before = _is_fusing
    _is_fusing = enabled
    try:
        yield
    finally:
        _is_fusing = before


def is_fusing() -> bool:
    """Return whether `fused` functions are compiled at present."""
    return _is_fusing


def empty_gradient(weight: Tensor) -> Tensor:
    """Return a gradient that takes no memory. DDP waits for one, even if its buffer is filled."""
    return torch.zeros_like(weight, layout=torch.sparse_coo)


def fused(
    token_arguments: int,
    unfused: Callable[..., Any] | None = None,
    is_linear: bool = False,
    is_narrow: bool = False,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Make a function of tensors a fused kernel.

    The function returns a tensor or a tuple of tensors. Its arguments are passed by position, and
    are tensors, None, or constants such as an epsilon.

    Args:
        token_arguments: How many of the first arguments have a row for each token.
        unfused: What to call outside `fusing()`, if the function as written would be slow or
            keep too much for the backward pass. It must compute the same values.
        is_linear: The function is linear in its first argument, and no other argument gets a
            gradient. The backward pass then has no need to keep that argument.
        is_narrow: Each token has only a few numbers. A sum over all tokens is then quicker as
            one kernel than as the two that spread it over the GPU.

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
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            return self._compiled_forward(*self._prepared(arguments))

    def backward(
        self,
        arguments: Sequence[Any],
        totals: dict[int, Tensor | None],
        gradients: Sequence[Tensor],
    ) -> dict[int, Tensor]:
        """Compute the gradients of the arguments whose positions are the keys of `totals`.

        A gradient is added to its total if it has one. The others are returned, by position.
        """
        gradients = tuple(_with_any_length(gradient.contiguous()) for gradient in gradients)
        totals = {at: None if total is None else total.detach() for at, total in totals.items()}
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
            found = torch.func.vjp(differentiable_outputs, *inputs)[1](gradients)
            returned = {}
            for position, gradient in zip(totals, found, strict=True):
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
    @staticmethod
    def forward(ctx: Any, kernel: _Kernel, *arguments: Any) -> Any:
        ctx.kernel = kernel
        ctx.constants = [None if isinstance(each, Tensor) else each for each in arguments]
        ctx.totals = {
            position: getattr(argument, "main_grad", None)
            for position, argument in enumerate(arguments)
            if ctx.needs_input_grad[1 + position]
        }
        tensors: list[Any] = [each if isinstance(each, Tensor) else None for each in arguments]
        if kernel.is_linear:  # only its shape matters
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
        given = [each for each, has in zip(gradients, ctx.has_gradient, strict=True) if has]
        found = ctx.kernel.backward(arguments, ctx.totals, given)
        for position in ctx.totals.keys() - found.keys():
            found[position] = empty_gradient(arguments[position])
        return None, *map(found.get, range(len(arguments)))


def _with_any_length(tensor: Tensor) -> Tensor:
    """Return an alias of the tensor whose first dimension the compiler treats as a variable."""
    # A view gives dimensions of size 1 the usual stride. Another would mean another compilation.
    alias = tensor.view(tensor.shape).detach()
    torch._dynamo.maybe_mark_dynamic(alias, 0)
    return alias


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
