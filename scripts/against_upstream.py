"""Compare the compatible protocol's verdicts with those of KernelBench's own evaluator.

    warpsmith kernelbench eval RUN --protocol compatible
    python scripts/against_upstream.py CHECKOUT RUN

CHECKOUT is KernelBench's repository, whose evaluator needs pydantic and tqdm. Each solution runs
there in a process of its own. With no GPU, the evaluator's calls into CUDA are made to do nothing,
and only solutions in plain PyTorch can be compared. The exit code is 1 if any verdict differs.
"""

import contextlib
import io
import multiprocessing
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from warpsmith.kernelbench import compatible
from warpsmith.kernelbench.runs import Run
from warpsmith.kernelbench.verdict import PRECISIONS

UNNEEDED = ("dotenv", "openai", "litellm", "requests")
COMPARED = ("correctness_trials", "max_difference", "correctness_issue", "runtime_error_name")
IN_CUDA = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "device")


def load_evaluator(checkout):
    sys.modules.update({name: mock.MagicMock() for name in UNNEEDED})
    sys.path.insert(0, str(checkout / "src"))
    with mock.patch.object(torch.cuda, "is_available", lambda: False):  # forks must start CUDA
        from kernelbench.eval import eval_kernel_against_ref

    return eval_kernel_against_ref


def outcome(compiled, correct, metadata):
    compared = {name: metadata[name] for name in COMPARED if name in metadata}
    return {"compiled": compiled, "correct": correct, **compared}


def evaluate(evaluator, problem, code, rules, gpu, link):
    if not gpu:
        torch.cuda = mock.Mock(wraps=torch.cuda, **{name: mock.MagicMock() for name in IN_CUDA})
        torch.cuda.is_available, torch.cuda.get_device_name = lambda: True, lambda device: "cpu"
    sys.stdout = sys.stderr = io.StringIO()  # it prints each solution's traceback
    with tempfile.TemporaryDirectory() as folder:
        result = evaluator(
            problem.code,
            code,
            num_correct_trials=compatible.TRIALS,
            num_perf_trials=rules.timed_calls,
            measure_performance=gpu,
            build_dir=folder,
            device=torch.device("cuda:0" if gpu else "cpu"),
            backend="triton" if "triton" in code else "cuda",
            precision=getattr(torch, PRECISIONS[rules.precision]),
            check_for_excessive_speedup=False,
        )
    link.send((outcome(result.compiled, result.correctness, result.metadata), result.runtime))


def upstreams(evaluator, problem, code, rules, gpu):
    """Its scripts count an evaluator that raises, dies or hangs as a solution not compiled."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=evaluate, args=(evaluator, problem, code, rules, gpu, theirs))
    process.start()
    theirs.close()
    try:
        with contextlib.suppress(EOFError):
            if ours.poll(rules.timeout):
                return ours.recv()
        return outcome(False, False, {}), -1.0
    finally:
        process.kill()
        process.join()


def main(checkout, folder):
    evaluator, run = load_evaluator(Path(checkout)), Run.open(Path(folder), None)
    problems, judged = {p.id: p for p in run.problems()}, run.judged("compatible")
    if not judged or any(rules.budget_gb for rules, _ in judged.values()):
        sys.exit(f"{folder} needs verdicts under --protocol compatible, without --budget")
    agreed = 0
    for (number, sample), (rules, verdict) in judged.items():
        code, gpu = run.solution(number, sample), verdict.device != "cpu"
        theirs, ms = upstreams(evaluator, problems[number], code, rules, gpu)
        ours = outcome(verdict.compiled, verdict.correct, verdict.metadata)
        agreed += ours == theirs
        words = f"both {verdict.reason}" if ours == theirs else f"ours {ours}, theirs {theirs}"
        if verdict.runtime and ms > 0:
            words += f"; {verdict.runtime.mean:.3g} ms here and {ms:.3g} there"
        print(f"{problems[number].name}, sample {sample}: {words}", flush=True)
    print(f"{agreed} of {len(judged)} verdicts agree")
    return int(agreed < len(judged))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
