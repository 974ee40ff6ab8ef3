"""Small graphs that mix shape arithmetic, reshapes, gathers, masks and reductions, from a seed.

Each step takes a value of [N,L,C] to another. Most have a right form, and wrong ones that show only at some sizes.
"""

import random

from tests.support.models import parse

_UNARY = ("Abs", "Neg", "Relu", "Tanh", "Sigmoid", "Log", "Sqrt", "Exp", "Reciprocal", "Sin")
_NUMBERS = (0, 1, 1, 2, 3, 4, 7, 8, 14, 20, 64, 100)


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.channels = self.random.choice((1, 2, 2, 4, 7))
        self.nodes, self.constants = [], []
        self.shape = self.node("Shape", "x")
        self.rows, self.length = (self.node("Gather", self.shape, self.integer(axis)) for axis in (0, 1))
        self.mask = self.node("Unsqueeze", "mask", self.integers(2))

    def node(self, operator, *inputs):
        name = f"v{len(self.nodes)}"
        self.nodes.append(f"{name} = {operator} ({', '.join(inputs)})")
        return name

    def constant(self, kind, *values):
        name = f"c{len(self.constants)}"
        self.constants.append(f"{kind} {name} = {{{', '.join(map(str, values))}}}")
        return name

    def integer(self, value):
        return self.constant("int64", value)

    def integers(self, *values):
        return self.constant(f"int64[{len(values)}]", *values)

    def number(self, value):
        return self.constant("float", value)

    def vector(self, *scalars):
        return self.node("Concat <axis = 0>", *(self.node("Unsqueeze", each, self.integers(0)) for each in scalars))

    def size(self, depth=2):
        """Arithmetic on the length, on constants, and now and then on the row count."""
        pick = self.random.choice
        if not depth or self.random.random() < 0.25:
            return pick([self.length] * 5 + [self.rows] + [self.integer(pick(_NUMBERS))] * 4)
        kind = pick(("Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where"))
        if kind == "Where":
            return self.unless(self.size(depth - 1), self.size(depth - 1))
        other = self.integer(pick(_NUMBERS[1:])) if kind in ("Div", "Mod") else self.size(depth - 1)
        return self.node(kind, self.size(depth - 1), other)

    def unless(self, usual, rare):
        """`usual` at the lengths that probes have."""
        kind, limit = self.random.choice((("Greater", 64), ("Greater", 20), ("Less", 3), ("Equal", 12)))
        return self.node("Where", self.node(kind, self.length, self.integer(limit)), rare, usual)

    def mostly(self, usual):
        chance = self.random.random()
        return usual if chance < 0.7 else self.unless(usual, self.size(1)) if chance < 0.9 else self.size()

    def mixed(self, value, axis):
        kind = self.random.choice(("Softmax", "CumSum", "ReduceMean", "ReduceMax"))
        if kind == "Softmax":
            return self.node(f"Softmax <axis = {axis}>", value)
        if kind == "CumSum":
            return self.node(kind, value, self.integer(axis))
        return self.node("Sub", value, self.node(kind, value, self.integers(axis)))

    def elementwise(self, value):
        return self.node(self.random.choice(_UNARY), value)

    def scaled(self, value):
        return self.node(self.random.choice(("Add", "Mul")), value, self.node("Cast <to = 1>", self.size()))

    def reshaped(self, value):
        rows, length, channels, free = self.rows, self.length, self.integer(self.channels), self.integer(-1)
        target = self.random.choice(
            (
                (rows, free),
                (free, channels),
                (free, length),
                (self.node("Mul", rows, length), channels),
                (rows, channels, free),
                (self.integer(0), free, channels),
                (free, self.integer(7)),
                (free, length, channels),
                (self.node("Mul", rows, channels), length),
            )
        )
        folded = self.node("Reshape", value, self.vector(*map(self.mostly, target)))
        if self.random.random() < 0.2:
            folded = self.node("Squeeze", folded)
        return self.node("Reshape", self.mixed(folded, self.random.choice((-1, -1, 1))), self.shape)

    def time_first(self, value):
        turned = self.node("Transpose <perm = [1, 0, 2]>", value)
        count = self.random.choice((self.integer(-1), self.node("Mul", self.length, self.rows)))
        flat = self.node("Reshape", turned, self.vector(count, self.mostly(self.integer(self.channels))))
        sizes = self.unless(self.vector(self.length, self.rows), self.vector(self.rows, self.length))
        sizes = self.random.choice((sizes, *[self.vector(self.length, self.rows)] * 3))
        back = self.node("Reshape", self.mixed(flat, 1), self.node("Concat <axis = 0>", sizes, self.integers(-1)))
        return self.node("Reshape", self.node("Transpose <perm = [1, 0, 2]>", back), self.shape)

    def gathered(self, value):
        zero, one = self.integer(0), self.integer(1)
        numbers = self.node("Unsqueeze", self.node("Range", zero, self.rows, one), self.integers(1))
        behind = self.node("Sub", self.length, self.integer(self.random.choice((1, 1, 3, 7))))
        offset = self.random.choice((behind, self.mostly(zero), self.node("Range", zero, self.length, one)))
        indices = self.node("Add", self.node("Mul", numbers, self.mostly(self.length)), offset)
        flat = self.node("Reshape", value, self.integers(-1, self.channels))
        return self.node("Add", value, self.node("Gather", flat, indices))

    def shifted(self, value):
        axis = self.random.choice((0, 1, 1, 2))
        zero, amount = self.integer(0), self.mostly(self.integer(1 if axis else 0))
        padded = self.node("Pad", value, self.vector(amount, zero), "", self.integers(axis))
        end = self.node("Gather", self.shape, self.integers(axis))
        return self.node("Slice", padded, self.vector(self.mostly(zero)), end, self.integers(axis))

    def placed(self, value):
        """Adds numbers that count along an axis."""
        axis = self.random.choice((0, 1, 1))
        count = self.mostly(self.length if axis else self.integer(1))
        numbers = self.node("Cast <to = 1>", self.node("Range", self.integer(0), count, self.integer(1)))
        return self.node("Add", value, self.node("Unsqueeze", self.elementwise(numbers), self.integers(1 - axis, 2)))

    def normalized(self, value):
        norm = self.node("ReduceL2", value, self.integers(2))
        return self.node("Div", value, self.node("Add", norm, self.number(self.random.choice((0, 0.01, 0.01)))))

    def sunk(self, scores, mask):
        low = self.number(self.random.choice((-50, -1e4, -1e9, -1e9, -3e38)))
        if self.random.random() < 0.5:
            return self.node("Where", self.node("Cast <to = 9>", mask), scores, low)
        return self.node("Add", scores, self.node("Mul", self.node("Sub", self.number(1), mask), low))

    def attended(self, value):
        scores = self.node("MatMul", value, self.node("Transpose <perm = [0, 2, 1]>", value))
        scores = self.elementwise(scores) if self.random.random() < 0.3 else scores
        weights = self.node("Softmax", self.sunk(scores, self.node("Transpose <perm = [0, 2, 1]>", self.mask)))
        return self.node("MatMul", weights, value)

    def positions(self, *axes):
        """The positions with these axes added. Now and then they stop rising in a long input."""
        numbers = self.node("Range", self.integer(0), self.length, self.integer(1))
        if self.random.random() < 0.1:
            numbers = self.node(self.random.choice(("Min", "Mod")), numbers, self.integer(self.random.choice((20, 64))))
        return self.node("Unsqueeze", numbers, self.integers(*axes))

    def keys_on(self):
        """The mask as flags of [N,1,L], in one of the ways that exporters write."""
        on, form = self.node("Cast <to = 9>", "mask"), self.random.choice(("plain", "flat", "pairs"))
        if form == "plain":
            return self.node("Unsqueeze", on, self.integers(1))
        numbers = self.node("Range", self.integer(0), self.rows, self.integer(1))
        row, key = self.node("Unsqueeze", numbers, self.integers(1, 2)), self.positions(0, 1)
        if form == "flat":
            flat = self.node("Reshape", on, self.integers(-1))
            return self.node("Gather", flat, self.node("Add", key, self.node("Mul", row, self.length)))
        size = self.node("Shape", self.node("Max", row, key))
        parts = (self.node("Unsqueeze", self.node("Expand", each, size), self.integers(-1)) for each in (row, key))
        return self.node("GatherND", on, self.node("Concat <axis = -1>", *parts))

    def related(self):
        """Flags of [L,L] that follow from the positions of a query and a key."""
        pick = self.random.choice
        form, offset = pick(("order", "order", "triangle", "window")), self.integer(pick((0, 0, 0, 0, 1, -1, 20, -20)))
        if form == "triangle":
            ones = self.node("ConstantOfShape <value = bool[1] {1}>", self.vector(self.length, self.length))
            return self.node(f"Trilu <upper = {pick((0, 0, 0, 1))}>", ones, offset)
        query, key = self.positions(1), self.positions(0)
        if form == "window":
            distance = self.node("Abs", self.node("Sub", key, query))
            return self.node(pick(("Less", "Less", "Greater")), distance, self.integer(pick((1, 3, 20, 64))))
        kind = pick(("LessOrEqual",) * 4 + ("Less", "Equal", "Greater", "GreaterOrEqual"))
        return self.node(kind, key, self.node("Add", query, offset))

    def attended_as_exported(self, value):
        pick = self.random.choice
        flags = [each() for each in pick(((self.keys_on,), (self.related,), *[(self.keys_on, self.related)] * 2))]
        allowed = self.node(pick(("And", "And", "And", "Or")), *flags) if len(flags) > 1 else flags[0]
        if self.random.random() < 0.3:
            square = self.node("Expand", allowed, self.vector(self.rows, self.length, self.length))
            operator = f"Attention <q_num_heads = 1, kv_num_heads = 1, is_causal = {pick((0, 0, 1))}>"
            return self.node(operator, value, value, value, self.node("Unsqueeze", square, self.integers(1)))
        low = self.number(pick((-50, -1e9, -3e38, -3e38))) if pick((0, 1, 1)) else self.node("Log", self.number(0))
        scores = self.node("MatMul", value, self.node("Transpose <perm = [0, 2, 1]>", value))
        weights = self.node("Softmax", self.node("Add", scores, self.node("Where", allowed, self.number(0), low)))
        if self.random.random() < 0.6:
            weights = self.node("Where", self.node("IsNaN", weights), self.number(pick((0, 0, 0, 1))), weights)
        return self.node("MatMul", weights, value)

    def pooled(self, value):
        kind, along = self.random.choice(("sum", "sum", "mean", "maximum", "first", "none")), self.integers(1)
        if kind == "first":
            return self.node("Gather <axis = 1>", value, self.integers(0))
        if kind == "maximum":
            return self.node("ReduceMax", self.sunk(value, self.mask), along)
        if kind == "none":
            return value
        total = self.node("ReduceSum", self.node("Mul", value, self.mask), along)
        return total if kind == "sum" else self.node("Div", total, self.node("ReduceSum", self.mask, along))

    def graph(self):
        by_position = [self.elementwise, self.elementwise, self.normalized, self.attended, self.placed]
        by_shape = [
            self.scaled,
            self.reshaped,
            self.reshaped,
            self.time_first,
            self.gathered,
            self.shifted,
            self.placed,
        ]
        by_mask = [self.attended_as_exported] * 3 + [self.elementwise]
        steps = self.random.choice((by_position, by_mask, by_shape, by_position + by_shape))
        value = "x"
        for step in self.random.choices(steps, k=self.random.randint(1, 3)):
            value = step(value)
        value = self.pooled(value)
        if self.random.random() < 0.3:
            # This hides a NaN.
            value = self.node("Cast <to = 1>", self.node("Greater", value, self.number(0.123)))
        inputs = f"float[N,L,{self.channels}] x, float[N,L] mask"
        nodes = "\n".join(self.nodes)
        return f"g ({inputs}) => (y) <{', '.join(self.constants)}> {{ {nodes}\ny = Identity ({value}) }}"


def random_graph(seed):
    """The model, and the size of its input's last axis."""
    writer = _Writer(seed)
    return parse(writer.graph(), opset=23), writer.channels
