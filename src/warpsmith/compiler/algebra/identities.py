"""Elementwise functions in a row that have a cheaper closed form.

They are rewritten once fused, and so after the derivative is taken: the slope of the cheaper form
can lose digits that its value keeps.
"""

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr

# From the first on tanh is 1, in float64 too. Up to the second, exp(2 * x) is a finite float32.
_CUTS = (20, 40)


def tanh_of_softplus(expr: Expr) -> Expr | None:
    """One division for a logarithm and a tanh. With e = exp(x) and n = e * (e + 2):

    tanh(where(20 < x, x, log1p(e)))  ->  where(20 < x, 1, n / (n + 2))
    """
    if expr.op != "tanh" or expr.args[0].op != "where":
        return None
    large, x, soft = expr.args[0].args
    if large.op != "lt" or large.args[1] is not x or soft.op != "log1p":
        return None
    cut, e = large.args[0], soft.args[0]
    if e.op != "exp" or e.args[0] is not x:
        return None
    if cut.op != "const" or not _CUTS[0] <= cut.value <= _CUTS[1]:
        return None
    n = build.mul(e, build.add(e, 2))
    return build.where(large, 1.0, build.div(n, build.add(n, 2), coarse=True))
