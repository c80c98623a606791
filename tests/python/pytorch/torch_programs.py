"""A seeded random PyTorch module, with the inputs of its calls and what happens to its weights between them."""

import contextlib
import math
import random

import torch

from torch_steps import STEPS

CALLS = 3
MOST_ELEMENTS = 30_000
LAYOUTS = {
    "contiguous": lambda shape: (shape, lambda base: base),
    "transposed": lambda shape: (shape[::-1], lambda base: base.permute(*reversed(range(len(shape))))),
    "channels last": lambda shape: ([shape[0], *shape[2:], shape[1]], lambda base: base.movedim(-1, 1)),
    "offset": lambda shape: ([shape[0] + 1, *shape[1:]], lambda base: base[1:]),
    "strided": lambda shape: ([*shape[:-1], 2 * shape[-1] + 1], lambda base: base[..., 1::2]),
    "expanded": lambda shape: ([shape[0], 1, *shape[2:]], lambda base: base.expand(shape)),
}


def _through_optimizer(weight):
    weight.grad = torch.full_like(weight, -1)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    weight.grad = None


# Each adds a half, and only the first leaves a trace in the tensor's version.
WEIGHT_CHANGES = {
    "in place": lambda weight: weight.detach().add_(0.5),
    "the middle, through data": lambda weight: weight.data.view(-1)[weight.numel() // 2].add_(0.5),
    "new memory": lambda weight: setattr(weight, "data", weight.data + 0.5),
    "a fused optimizer": _through_optimizer,
}


class RejectedError(Exception):
    """A step does not fit the program."""


class RandomProgram(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.choice([torch.float32] * 5 + [torch.float16, torch.bfloat16] * 2 + [torch.float64])
        self.mode = self.choice(["no_grad"] * 3 + ["inference_mode"] * 2 + ["export", "training", "training"])
        self.trains = self.mode == "training"
        self.freezes = self.mode != "export" and self.chance(0.2)
        may_change = self.mode != "export" and (self.trains or not self.freezes)
        self.change = self.choice(list(WEIGHT_CHANGES)) if may_change and self.chance(0.6) else None
        self.special = self.choice([[]] * 3 + [[1e15, -1e15, 1e-30, 0.0, -0.0], [math.inf, -math.inf], [math.nan]])
        if self.trains and not all(map(math.isfinite, self.special)):
            self.special = []  # Eager mode's gradient at NaN depends on whether the element falls in a vector.
        if self.dtype == torch.float16:
            self.special = [math.copysign(100, each) if abs(each) == 1e15 else each for each in self.special]
        self.parameters, self.buffers, self.lines = {}, {}, []
        self._make_inputs()
        self._make_lines()

    def _make_inputs(self):
        shape = [self.choice((2, 3, 4, 5, 8, 16)) for _ in range(self.choice((2, 3, 3, 4, 4, 4)))]
        shape[0] = min(shape[0], 5)
        self.dynamic_axis = self.choice((0, 0, len(shape) - 2)) if self.chance(0.35) else None
        self.inputs = ["x", "y"][: self.randint(1, 2)]
        self.layouts = [self.choice(["contiguous", *LAYOUTS]) for _ in self.inputs]
        self.shapes = [
            [size + 2 * call * (axis == self.dynamic_axis) for axis, size in enumerate(shape)] for call in range(CALLS)
        ]
        self.bases = [[self._input(LAYOUTS[layout](each)[0]) for layout in self.layouts] for each in self.shapes]

    def _input(self, shape):
        base = torch.randn(shape, generator=self.generator)
        for value in self.special:
            base.view(-1)[self.randrange(base.numel())] = value
        return base.to(self.dtype)

    def _make_lines(self):
        self.variables, wanted = list(self.inputs), self.randint(3, 8)
        self._scopes = self._run(self.lines)
        while len(self.variables) < len(self.inputs) + wanted:
            kept = dict(self.parameters), dict(self.buffers), list(self.lines)
            operand = self.variables[-1] if self.chance(0.85) else self.choice(self.variables)
            name = f"v{len(self.variables)}"
            try:
                if (expression := self.choice(STEPS)(self, operand)) is None:
                    raise RejectedError
                self.lines.append(f"{name} = {expression}")
                scopes = self._run(self.lines)
                if not all(2 <= each[name].dim() <= 5 and 0 < each[name].numel() < MOST_ELEMENTS for each in scopes):
                    raise RejectedError
            except (RejectedError, RuntimeError, IndexError, ValueError, AssertionError):
                self.parameters, self.buffers, self.lines = kept
            else:
                self._scopes = scopes
                self.variables.append(name)
        self.outputs = [each for each in self.variables[:-1] if self.chance(0.12)] + self.variables[-1:]

    def _run(self, lines):
        """The variables after those lines, for the first two calls."""
        scopes = []
        for call in range(2):
            module = self.module("cpu", torch.float32, [*lines, "return locals()"])
            with torch.set_grad_enabled(self.trains):
                scopes.append(module(*self.arguments(call, "cpu", torch.float32)[1]))
                if self.trains and lines and (last := list(scopes[-1].values())[-1]).requires_grad:
                    last.sum().backward()
        return scopes

    # What steps use.

    def chance(self, probability):
        return self.random() < probability

    def values(self, name):
        return [scope[name] for scope in self._scopes]

    def rank(self, name):
        return self.values(name)[0].dim()

    def axis(self, name):
        return self.randrange(self.rank(name))

    def fixed(self, name, axis):
        first, second = (each.shape[axis] for each in self.values(name))
        if first != second:
            raise RejectedError
        return first

    def like(self, name):
        """A variable of the same shape, which may be that one."""
        shapes = [each.shape for each in self.values(name)]
        return self.choice([other for other in self.variables if [each.shape for each in self.values(other)] == shapes])

    @staticmethod
    def is_dense(tensor):
        return tensor.permute(tensor.dim_order()).is_contiguous()

    def weight(self, *shape):
        return self._add_tensor(self.parameters, "w", shape)

    def buffer(self, *shape):
        return self._add_tensor(self.buffers, "b", shape)

    def _add_tensor(self, table, prefix, shape):
        name = f"{prefix}{len(table)}"
        table[name] = (torch.randn(shape, generator=self.generator) / math.sqrt(math.prod(shape[1:]) or 1)).to(
            self.dtype
        )
        return f"self.{name}"

    def add_statement(self, line):
        self.lines.append(line)

    # What a check uses.

    def source(self, lines=None):
        lines = lines or [*self.lines, f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def forward(self, {', '.join(self.inputs)}):", *lines])

    def module(self, device, dtype, lines=None):
        scope = {"torch": torch, "F": torch.nn.functional}
        exec(self.source(lines), scope)
        module = type("Program", (torch.nn.Module,), {"forward": scope["forward"]})()
        for name, tensor in self.parameters.items():
            module.register_parameter(name, torch.nn.Parameter(tensor.to(device, dtype, copy=True)))
        for name, tensor in self.buffers.items():
            module.register_buffer(name, tensor.to(device, dtype, copy=True))
        return module

    def arguments(self, call, device, dtype):
        """The memory behind each input of a call, and those inputs. In training, the first needs its gradient."""
        bases = [base.to(device, dtype, copy=True) for base in self.bases[call]]
        bases[0].requires_grad_(self.trains)
        views = (LAYOUTS[layout](self.shapes[call])[1] for layout in self.layouts)
        return bases, [view(base) for view, base in zip(views, bases, strict=True)]

    def grad_mode(self):
        modes = {"training": contextlib.nullcontext, "inference_mode": torch.inference_mode}
        return modes.get(self.mode, torch.no_grad)()

    def __str__(self):
        weights = {name: list(tensor.shape) for name, tensor in (self.parameters | self.buffers).items()}
        return (
            f"# {self.mode}, {self.dtype}, freeze={self.freezes}, special values {self.special}\n"
            f"# inputs {self.shapes}, {self.layouts}, dynamic axis {self.dynamic_axis}\n"
            f"# weights {weights}, changed between calls: {self.change}\n{self.source()}"
        )
