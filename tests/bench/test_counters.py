"""The comparison with hardware counters, as far as it goes without any."""

import pytest

from warpsmith.base.errors import Unsupported
from warpsmith.bench import counters
from warpsmith.bench.counter_records import Case, Counters, StepSum
from warpsmith.bench.records import Settings
from warpsmith.bench.studies import STUDIES, Asked, Running
from warpsmith.report import record

TABLE = """==PROF== Connected to process 7
"ID","Kernel Name","dram__bytes_read.sum","dram__bytes_write.sum",\
"sm__ops_path_tensor_src_bf16_dst_fp32.sum","smsp__sass_thread_inst_executed_op_ffma_pred_on.sum"
"","","byte","byte","","inst"
"0","at::cuda::spin_kernel(long)","9","9","0","9"
"1","copy<float, 2>(a, b)","1,000","900","n/a","5"
"2","at::cuda::spin_kernel(long)","9","9","0","9"
"3","gemm","3,000","0","8,000","0"
"4","reduce","0","1,000","0","100"
"""


def test_readings_are_summed_for_each_case_and_judged():
    cases = [Case("copy", counted_bytes=2000), Case("product", "", 1, "", 1000, 8000)]
    counters.add_readings(cases, TABLE)
    assert [(it.read_bytes, it.read_flops) for it in cases] == [(1900, None), (4000, 8200)]
    assert [it.agreeing for it in cases] == [["bytes"], ["operations"]]
    assert Counters(True, cases, [StepSum("step", 1, 96, 100)]).passed
    assert not Counters(True, cases, [StepSum("step", 1, 94, 100)]).passed
    cases[1].counted_flops = 6900
    assert not Counters(True, cases).passed
    assert "NEITHER" in STUDIES["counters"].markdown(Counters(True, cases))


def test_a_missing_case_is_not_passed_over():
    with pytest.raises(Unsupported, match="2 of 3 cases"):
        counters.add_readings([Case("a"), Case("b"), Case("c")], TABLE)


@pytest.mark.slow
def test_the_study_on_a_cpu():
    settings = Settings("cpu", (), ())
    study = counters.plan(settings, Asked())
    counters.run(study, settings, Running(print, lambda: None, 10))
    assert [it.counted_flops for it in study.cases[3:]] == [2 * 512 * 256 * 7] * 3
    assert study.cases[0].counted_bytes == 2 * 4 * 64 * 2048
    assert "NVIDIA GPU" in study.unread and all(0 < it.ratio <= 1 for it in study.steps)
    assert record.from_data(Counters, record.to_data(study)) == study
