"""The `kernelbench` group. Each of its commands has its own file."""

import typer

from warpsmith.cli import judge, kernelbench_generate, kernelbench_score, kernelbench_solve

app = typer.Typer(no_args_is_help=True, help="Write, judge and score KernelBench solutions.")
app.command()(kernelbench_solve.solve)
app.command()(kernelbench_generate.generate)
app.command("eval")(judge.evaluate)
app.command()(kernelbench_score.score)
