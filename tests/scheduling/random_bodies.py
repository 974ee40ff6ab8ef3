"""Random graphs of nested If, Loop and Scan nodes. Some mix rows, mostly where no probe would notice."""

import random
from itertools import count

from tests.support.models import parse

# No probe draws this value of `k`, or of `x`.
RARE = 777
_DEEPEST = 3


def random_bodies(seed):
    """A model from `x`, of [rows, length, 2], and the scalar `k`, to `y`, of [rows, 2]."""
    writer = _Writer(random.Random(seed))
    nodes, result = writer.block("start", 0, [])
    return parse(f"""g (float[N,L,2] x, int64 k) => (y)
        <bool yes = {{1}}, float[2] bias = {{0.5, -1}}, float[2,2] w = {{0.5, -0.25, 0.25, 0.75}},
        float rare = {{{RARE}}}, int64 zero = {{0}}, int64 one = {{1}}, int64[1] at0 = {{0}}, int64[1] at1 = {{1}}> {{
        sizes = Shape (x) n = Gather (sizes, zero) l = Gather (sizes, one)
        first = Gather <axis = 1> (x, zero) start = Softsign (first)
        found = Equal (first, rare) hit = Cast <to = 1> (found)
        {nodes} y = Identity ({result}) }}""")


class _Writer:
    """Each step takes a value of [rows, 2], and returns the text of its nodes and their result of that shape."""

    def __init__(self, source):
        self._random, self._numbers = source, count()

    def block(self, value, depth, counters):
        """`counters` are the iteration numbers of the loops around it."""
        texts = []
        for _ in range(self._random.randint(1, 3 if depth == 0 else 2)):
            if self._random.random() < 0.8 * (1 - depth / _DEEPEST):
                step = self._random.choice((self._if, self._if, self._loop, self._scan, self._turned))
                text, value = step(value, depth + 1, counters)
            else:
                text, value = self._plain(value, counters)
            texts.append(text)
        return "\n".join(texts), value

    def _names(self, number):
        return [f"v{next(self._numbers)}" for _ in range(number)]

    def _pick(self, safe, unsafe):
        return self._random.choice(unsafe if self._random.random() < 0.07 else safe)

    def _plain(self, value, counters):
        a, b, c, out = self._names(4)
        counter = self._random.choice(["k", *counters, *counters])
        at = f"{a} = Mod ({counter}, l)"
        safe = [
            f"{out} = Softsign ({value})",
            f"{out} = Softmax ({value})",
            f"{a} = MatMul ({value}, w) {out} = Softsign ({a})",
            f"{at} {b} = Gather <axis = 1> (x, {a}) {c} = Add ({value}, {b}) {out} = Softsign ({c})",
            f"{a} = Cast <to = 1> (l) {out} = Div ({value}, {a})",
            f"{a} = CumSum (hit, one) {out} = Add ({value}, {a})",
        ]
        unsafe = [
            f"{out} = Softmax <axis = 0> ({value})",
            f"{a} = CumSum (hit, zero) {out} = Add ({value}, {a})",
            f"{a} = Cast <to = 1> (n) {b} = Mul (hit, {a}) {out} = Add ({value}, {b})",
            f"{a} = Min ({counter}, one) {b} = Sub (one, {a}) {out} = CumSum ({value}, {b})",
            f"{a} = Mod ({counter}, n) {b} = Gather ({value}, {a}) {c} = Mul (hit, {b}) {out} = Add ({value}, {c})",
        ]
        return self._pick(safe, unsafe), out

    def _condition(self, counters):
        a, b, out = self._names(3)

        def compared(name, kind, *limits):
            return f"{a} = Constant <value_int = {self._random.choice(limits)}> () {out} = {kind} ({name}, {a})"

        safe = [
            compared("k", "Equal", RARE),
            compared("l", self._random.choice(("Equal", "Less", "Greater")), 2, 9),
            compared("n", "Greater", 0),
            *(compared(counter, "Equal", 1, 2, 8) for counter in counters),
        ]
        unsafe = [
            compared("n", "Greater", 1, 4),
            f"{a} = ReduceMax <keepdims = 0> (hit) {out} = Cast <to = 9> ({a})",
            f"{b} = Mul (n, l) {compared(b, 'Greater', 30)}",
        ]
        return self._pick(safe, unsafe), out

    def _branches(self, condition, then, otherwise):
        (out,) = self._names(1)
        bodies = [f"b () => ({result}) {{ {nodes} }}" for nodes, result in (then, otherwise)]
        return f"{out} = If ({condition}) <then_branch = {bodies[0]}, else_branch = {bodies[1]}>", out

    def _if(self, value, depth, counters):
        before, condition = self._condition(counters)
        text, out = self._branches(condition, *(self.block(value, depth, counters) for _ in range(2)))
        return f"{before} {text}", out

    def _turned(self, value, depth, counters):
        """One If may move the rows to the other axis, and a second moves them back."""
        before, condition = self._condition(counters)

        def turn(given):
            a, b = self._names(2)
            return self._branches(condition, (f"{a} = Transpose ({given})", a), (f"{b} = Neg ({given})", b))

        (there, turned), (middle,) = turn(value), self._names(1)
        back, out = turn(middle)
        return f"{before} {there} {middle} = {self._pick(['Softsign'], ['Softmax'])} ({turned}) {back}", out

    def _loop(self, value, depth, counters):
        limit, i, c, d, state, a, b, each, last, stacked, bound = self._names(11)
        limits = [f"Constant <value_int = {self._random.randint(1, 3)}> ()", "Identity (l)", f"Max ({bound}, one)"]
        limits.append(f"Identity ({bound})")
        # Loops over the length inside each other would take too long on the longest probes.
        limits = limits[:1] if counters else limits
        ends = [f"{d} = Identity ({c})"] * 2 + [f"{d} = Less ({i}, {self._random.choice(('one', 'l', 'k'))})"]
        end = self._pick(ends, [f"{d} = Less ({i}, n)"])
        # The state may get its rows only from the first iteration.
        start, joined = self._random.choice(((value, state), (value, state), ("bias", value)))
        nodes, result = self.block(b, depth, [*counters, i])
        text = f"""{bound} = Mod (k, l) {limit} = {self._pick(limits, ["Identity (n)"])}
            {last}, {stacked} = Loop ({limit}, yes, {start})
            <body = b (int64 {i}, bool {c}, {state}) => (bool {d}, {result}, {each}) {{
                {end} {a} = Add ({state}, {joined}) {b} = Softsign ({a}) {nodes} {each} = Neg ({result}) }}>"""
        return self._either(text, last, stacked, 0)

    def _scan(self, value, depth, counters):
        state, now, a, b, each, last, stacked = self._names(7)
        # A Scan has no counter, so `k` stands in for one.
        nodes, result = self.block(b, depth, [*counters, "k"])
        axis, direction = self._random.randrange(3), self._random.randrange(2)
        text = f"""{last}, {stacked} = Scan ({value}, {"w" if counters else "x"})
            <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [{direction}], scan_output_axes = [{axis}],
            body = b ({state}, {now}) => ({result}, {each}) {{
                {a} = Add ({state}, {now}) {b} = Softsign ({a}) {nodes} {each} = Neg ({result}) }}>"""
        return self._either(text, last, stacked, axis)

    def _either(self, text, last, stacked, axis):
        """Goes on with the last state, or with the sum of the scan output, whose iterations are on `axis`."""
        if self._random.random() < 0.5:
            return text, last
        end, along, total, out = self._names(4)
        summing = f"""{end} = Neg (one) {along} = Constant <value_int = {self._pick([axis], [0, 1])}> ()
            {total} = CumSum ({stacked}, {along}) {out} = Gather <axis = {axis}> ({total}, {end})"""
        return f"{text} {summing}", out
