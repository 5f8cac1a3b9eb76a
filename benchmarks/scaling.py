"""How cost grows: with ranks, with the token rate, and with the size of the input."""

import shutil

from benchmarks.bench import WARM_UP_RUNS, Bench
from benchmarks.captures import Capture
from benchmarks.commands import replay_once, ship_once, ship_start_up_s, start_up_s
from benchmarks.results import RATE
from benchmarks.vllm_load import BATCH, vllm_capture
from benchmarks.workers import WORKER, warm_worker_costs, worker_costs

TOKENS_PER_S = 20_000
_FAST_SERVER = {
    "ranks": 8,
    "requests_per_s": 160,
    "median_output_tokens": 100,
    "overload_factor": 1,
    "max_batch": 1024,
    "kv_blocks": 65_536,
    "step_ms": 3,
    "prefill_ms_per_token": 0.002,
    "decode_ms_per_request": 0.01,
}


def _at_token_rate(bench: Bench, load: str, capture: Capture, ship_fixed_s: float) -> None:
    traffic_s, unit = capture.output_tokens / TOKENS_PER_S, f"% of a core at {TOKENS_PER_S:,} tokens/s"
    bench.results.add(
        f"{WORKER}, {load}", unit, (100 * cost.cpu_s / traffic_s for cost in warm_worker_costs(bench, capture))
    )
    cost, _ = ship_once(bench, capture, checked=False)  # the worker has just checked what `ship` makes of it
    bench.results.add(f"`ship`, {load}", unit, [100 * (cost.cpu_s - ship_fixed_s) / traffic_s])
    shutil.rmtree(capture.prof)


def vllm(bench: Bench) -> None:
    batches, fixed_s = max(1, len(bench.capture.answers) // (2 * BATCH)), ship_start_up_s(bench)
    for ranks in (8, 64):
        _at_token_rate(bench, f"vLLM, {ranks} ranks", vllm_capture(bench.new_path(), ranks, batches), fixed_s)


def tokens(bench: Bench) -> None:
    capture = Capture.simulated(bench.new_path(), requests=max(1, len(bench.capture.answers) // 2), **_FAST_SERVER)
    _at_token_rate(bench, "MindIE, 8 ranks", capture, ship_start_up_s(bench))


def tenfold(bench: Bench) -> None:
    """One run each, as it is ten runs long."""
    large = bench.capture.repeated(bench.new_path(), 10)
    shipping, _ = ship_once(bench, large, checked=False)  # the worker is about to check what `ship` makes of it
    joining = worker_costs(bench, [bench.capture] * WARM_UP_RUNS + [large])[-1]
    replaying = replay_once(bench, large, "--format", "jsonl")
    for what, cost, fixed_s in (
        ("`ship`", shipping, ship_start_up_s(bench)),
        (WORKER, joining, 0),
        (
            "`replay --format jsonl`",
            replaying,
            start_up_s(bench, lambda tiny: replay_once(bench, tiny, "--format", "jsonl")),
        ),
    ):
        bench.results.add(f"{what}, ten times the size", RATE, [large.rows / (cost.cpu_s - fixed_s)])
        bench.results.add(f"{what}, ten times the size: peak memory", "MB", [cost.peak_mb])
    shutil.rmtree(large.prof)
