"""First guesses at an op's arguments, from their annotations, their names and what the code does with them.

Sizes are all alike, so that most products and broadcasts fit whatever the op means by them.
"""

from __future__ import annotations

import ast
import re

from gradcheck_cli.spec.definitions import Definition, SpecParameter

_SIZE = 4
_KERNEL = 3
_SCALARS_BY_NAME = (
    (r"dim|axis", "-1"),
    (r"eps|epsilon|tol", "1.0e-5"),
    (r"kernel_size|window_size", str(_KERNEL)),
    (r"padding|pad", "0"),
    (r"stride|dilation|groups", "1"),
    (r"k|n|.*heads|num_layers|depth|order|steps|power|exponent", "2"),
    (r"training|inplace|causal|keepdim|(is|use|has)_.*", "false"),
    (r".*(features|channels|size|_dim)|(num|n|d)_.*|hidden|width|height", str(_SIZE)),
    (r"alpha|temperature|tau|threshold|margin|lambd?a?_?|factor|rate|dropout|momentum|.*slope", "0.5"),
)
_SCALARS_BY_TYPE = {"bool": "false", "int": "2", "float": "0.5", "str": '""'}
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "linear", "einsum", "embedding"}
_NEEDS_POSITIVE = {"log", "log2", "log10", "sqrt", "rsqrt", "reciprocal"}
_LOSSES_WITH_LABELS = {"cross_entropy", "nll_loss", "gather", "one_hot"}


class Guesser:
    """Guesses a value for each parameter of one definition, as YAML text."""

    def __init__(self, definition: Definition) -> None:
        self.nodes = [node for piece in definition.code for node in ast.walk(piece)]
        self.calls = {node.attr for node in self.nodes if isinstance(node, ast.Attribute)}
        if any(isinstance(node, ast.MatMult) for node in self.nodes):
            self.calls.add("matmul")
        spatial = [int(found[1]) for call in self.calls if (found := re.search(r"[a-z]([123])d$", call))]
        self.spatial_dims = max(spatial, default=2 if "grid_sample" in self.calls else 0)

    def constructor_argument(self, parameter: SpecParameter) -> str:
        if parameter.name == "dim":
            return str(_SIZE)
        scalar = _scalar_by_name(parameter.name)
        if "Tensor" in parameter.annotation:
            return self._tensor(parameter.name)
        return scalar or (None if parameter.annotation == "int" else _scalar_by_type(parameter)) or str(_SIZE)

    def argument(self, parameter: SpecParameter) -> str:
        name, annotation = parameter.name, parameter.annotation
        if "Tensor" in annotation:
            tensor = self._tensor(name)
            return (
                f"[{tensor}, {tensor}]" if re.search(r"list|tuple|sequence", annotation.lower()) else tensor
            )
        if by_type := _scalar_by_type(parameter):
            by_name = _scalar_by_name(name)
            return by_name if by_name and annotation == "int" and "." not in by_name else by_type
        if self._used_as_tensor(name) or (name == "k" and self._has_parameter("q")):
            return self._tensor(name)
        return _scalar_by_name(name) or ("0.5" if self._kept_on_context(name) else self._tensor(name))

    def _tensor(self, name: str) -> str:
        word = name.lower()
        is_label = re.fullmatch(r"(label|target)s?", word) and self.calls & _LOSSES_WITH_LABELS
        if is_label or re.fullmatch(r"(.*_)?(index|indices|idx|ids)", word):
            rank = 2 if "gather" in self.calls and not is_label else 1
            return f"{{shape: {[_SIZE] * rank}, dtype: int64, init: randint, high: {_SIZE}}}"
        shape = self._shape(name)
        if word.endswith("mask"):
            return f"{{shape: {shape}, dtype: bool}}"
        if word in ("grid", "flow") and self.spatial_dims:
            return f"{{shape: {[2, _SIZE, _SIZE, 2]}, init: uniform, low: -1, high: 1}}"
        if self._must_be_positive(name):
            return f"{{shape: {shape}, init: uniform, low: 0.5, high: 2}}"
        return f"{{shape: {shape}}}"

    def _shape(self, name: str) -> list[int]:
        word = name.lower()
        is_weight = word in ("w", "weight", "weights", "kernel")
        if is_weight and any(call.startswith("conv") for call in self.calls):
            return [_SIZE, _SIZE, *[_KERNEL] * self.spatial_dims]
        if rank := self._unpacked_rank(name):
            return [2, *[_SIZE] * (rank - 1)] if rank > 3 else [_SIZE] * rank
        if word in ("bias", "gamma", "beta") or (word == "b" and self._has_parameter("w", "weight")):
            return [_SIZE]
        if is_weight:
            return [_SIZE] * (2 if self.calls & _PRODUCTS else 1)
        if self.spatial_dims:
            return [2, *[_SIZE] * (self.spatial_dims + 1)]
        return [_SIZE] * (3 if "bmm" in self.calls else 2)

    def _must_be_positive(self, name: str) -> bool:
        """Whether the code has a call such as `x.log()`. A needless bound would hide the negative side."""
        return any(
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in _NEEDS_POSITIVE
            and any(_is_name(operand, name) for operand in (node.func.value, *node.args))
            for node in self.nodes
        )

    def _has_parameter(self, *names: str) -> bool:
        return any(isinstance(node, ast.arg) and node.arg in names for node in self.nodes)

    def _unpacked_rank(self, name: str) -> int | None:
        """Returns the rank that the code expects, from a line such as `n, c, h, w = x.shape`."""
        shapes = (f"{name}.shape", f"{name}.size()")
        for node in self.nodes:
            if isinstance(node, ast.Assign) and ast.unparse(node.value) in shapes:
                target = node.targets[0]
                if isinstance(target, ast.Tuple):
                    return len(target.elts)
        return None

    def _used_as_tensor(self, name: str) -> bool:
        for node in self.nodes:
            if isinstance(node, ast.Attribute) and _is_name(node.value, name):
                return True
            saves = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".save_for_backward")
            if saves and any(_is_name(saved, name) for saved in ast.iter_child_nodes(node)):
                return True
        return False

    def _kept_on_context(self, name: str) -> bool:
        """Whether the code has `ctx.name = name`, which is how a Function keeps what is no tensor."""
        return any(
            isinstance(node, ast.Assign)
            and ast.unparse(node.targets[0]).lstrip("(").startswith("ctx.")
            and any(_is_name(value, name) for value in getattr(node.value, "elts", [node.value]))
            for node in self.nodes
        )


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _scalar_by_name(name: str) -> str | None:
    return next((value for pattern, value in _SCALARS_BY_NAME if re.fullmatch(pattern, name)), None)


def _scalar_by_type(parameter: SpecParameter) -> str | None:
    words = re.findall(r"\w+", parameter.annotation)
    value = next((_SCALARS_BY_TYPE[word] for word in words if word in _SCALARS_BY_TYPE), None)
    is_sequence = value and words[0].lower() in ("list", "tuple", "sequence")
    return f"[{value}, {value}]" if is_sequence else value
