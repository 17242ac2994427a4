"""The rules that judge a job's records, on made-up ones."""

from reprotrack.audit.verdicts import fault_in_repeats, judge_against
from reprotrack.numerics.difference import Tolerance
from reprotrack.results.audit import Audit, JobResult
from tests.support.audits import CRASHED, made_up_run

ONE_ULP_MORE = 1 + 2**-23


def test_equal_bits_pass():
    judgement = judge_against(made_up_run(), [made_up_run()], None)
    assert (judgement.verdict, judgement.summary) == ("identical", "identical in 4 steps")
    assert (judgement.notes, judgement.next) == ((), None)


def test_a_divergence_says_where_and_offers_the_blessing():
    run = made_up_run(2)
    judgement = judge_against(made_up_run(), [run], None)
    assert judgement.summary == "diverged: first at step 2, forward, net (max 8,388,608 ULP)"
    assert judgement.next.startswith(f"reprotrack bless {run.info.id[:12]} -m")


def test_equal_bits_do_not_pass_a_run_that_stopped_short_or_went_on():
    baseline = made_up_run()
    verdicts = [judge_against(baseline, [made_up_run(steps=steps)], None).verdict for steps in (3, 5)]
    assert verdicts == ["inconclusive", "inconclusive"]


def test_only_a_tolerance_that_is_wide_enough_passes_a_difference():
    baseline, run = made_up_run(), made_up_run(1.00001)
    exact, tight, loose = (
        judge_against(baseline, [run], tolerance) for tolerance in (None, Tolerance(rtol=1e-7), Tolerance(rtol=1e-3))
    )
    assert (exact.verdict, tight.verdict, loose.verdict) == ("diverged", "diverged", "within_tolerance")
    assert loose.summary == "within tolerance; it differs from step 2, forward, net"
    assert loose.notes == ("Changed: env.SCALE  1 → 1.00001",)


def test_the_repeat_furthest_from_the_baseline_counts():
    tolerance = Tolerance(rtol=0.015)
    repeats = [made_up_run(1.01), made_up_run(1.02)]
    assert fault_in_repeats(repeats, tolerance) is None
    judgement = judge_against(made_up_run(), repeats, tolerance)
    assert judgement.verdict == "diverged"
    assert judgement.record is repeats[1]


def test_an_environment_that_changed_no_number_passes_and_is_noted():
    judgement = judge_against(made_up_run(), [made_up_run(variables={"CUBLAS_WORKSPACE_CONFIG": ":16:8"})], None)
    assert judgement.verdict == "identical"
    assert judgement.notes == ("Changed, without changing the numbers: env.CUBLAS_WORKSPACE_CONFIG  (absent) → :16:8",)


def test_every_repeat_must_be_whole_and_agree_with_the_first():
    first, same, other, crashed = made_up_run(), made_up_run(), made_up_run(ONE_ULP_MORE), made_up_run(**CRASHED)
    assert fault_in_repeats([first, same], None) is None
    assert fault_in_repeats([first, crashed], None).verdict == "inconclusive"
    fault = fault_in_repeats([first, same, other], None)
    assert fault.verdict == "repeats_differ"
    assert fault.summary == "repeat 3 disagrees with the first: first at step 2, forward, net (max 1 ULP)"
    assert fault.next == f"reprotrack explain {first.info.id[:12]} {other.info.id[:12]}"


def test_an_audit_is_as_bad_as_its_worst_job():
    def verdict(*verdicts):
        jobs = tuple(JobResult("job", verdict, "") for verdict in verdicts)
        return Audit(suite="suite", started="", folder="", jobs=jobs).verdict

    assert verdict("identical", "within_tolerance", "check_passed", "blessed") == "passed"
    assert verdict("identical", "no_baseline") == verdict() == "inconclusive"
    assert verdict("not_run", "diverged", "identical") == "failed"
