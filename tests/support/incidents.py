"""One long prefill that delays ten short requests, as each framework's spans show it. Times are in milliseconds."""

from tests.support.replays import span

LONG, SHORTS = "long-prompt", [f"short-{number}" for number in range(10)]
LONG_TOKENS, SHORT_TOKENS = 8000, 20
SUFFIX = "-0123abcd"


def _schedule(name, start_ms, end_ms=None, **attrs):
    return span(name, start_ms, end_ms, domain="Schedule", **attrs)


def mindie(shorts=SHORTS):
    """The short requests arrive every 100 ms, and wait in the queue until the long one has its token at 2,003 ms."""
    spans, everyone = [], [LONG, *shorts]

    def step(at_ms, tokens, iteration, outputs_ms):
        entries = [{"rid": rid, "iter": iteration, "num_scheduled_tokens=": count} for rid, count in tokens.items()]
        spans.append(_schedule("BatchSchedule", at_ms, at_ms + 0.2, rid=entries, batchType=iteration))
        spans.append(_schedule("Execute", at_ms + 0.3, at_ms + 0.4, rid=entries))
        spans.append(span("forward", at_ms + 1, outputs_ms - 1, domain="ModelExecute", pid=2, rid=entries))
        spans.extend(span("sendResponse", outputs_ms, domain="Engine", rid=rid, endFlag=iteration) for rid in tokens)

    for place, rid in enumerate(everyone):
        at_ms, tokens = 100 * place, SHORT_TOKENS if place else LONG_TOKENS
        spans.append(span("httpReq", at_ms, at_ms + 1, rid=rid))
        spans.append(span("encode", at_ms + 0.1, at_ms + 0.9, rid=rid, **{"recvTokenSize=": tokens}))
        spans.append(_schedule("Enqueue", at_ms + 2, rid=rid, status="waiting", **{"QueueSize=": max(place, 1)}))
        spans.append(span("DecodeEnd", 2056, rid=rid, **{"replyTokenSize=": 2}))
    step(3, {LONG: LONG_TOKENS}, 0, 2003)
    step(2004, dict.fromkeys(shorts, SHORT_TOKENS), 0, 2034)
    step(2035, dict.fromkeys(everyone, 1), 1, 2055)
    for at_ms, free in ((3.3, 1000), (4, 400)):
        spans.append(span("Free", at_ms, domain="KVCache", **{"deviceBlock=": free, "scope#dp": 0}))
    return spans


def _vllm(steps):
    """`steps` are (start, outputs, tokens by id). Only between two steps does the engine take requests in."""
    prompts = {LONG: LONG_TOKENS} | dict.fromkeys(SHORTS, SHORT_TOKENS)
    spans = [span("httpReq", 10 * place, domain="Engine", rid=rid) for place, rid in enumerate(prompts)]
    computed, listed, waiting = dict.fromkeys(prompts, 0), dict.fromkeys(prompts, 0), {"scope#QueueName": "WAITING"}
    for start_ms, outputs_ms, tokens in steps:
        for place, rid in enumerate(rid for rid in tokens if not listed[rid]):
            own = {"pid": 2, "rid": rid + SUFFIX, **waiting}
            spans.append(_schedule("Enqueue", start_ms - 0.5 + place / 100, **own, **{"QueueSize=": place + 1}))
            spans.append(_schedule("Dequeue", start_ms + 0.1, **own, **{"QueueSize=": 0}))
        entries = [
            {"rid": rid + SUFFIX, "iter": listed[rid], "num_scheduled_tokens": count}
            | {"num_prompt_tokens": prompts[rid], "num_computed_tokens": computed[rid]}
            for rid, count in tokens.items()
        ]
        spans.append(_schedule("batchFrameworkProcessing", start_ms, start_ms + 0.2, pid=2, rid=entries))
        for rid, count in tokens.items():
            computed[rid], listed[rid] = computed[rid] + count, listed[rid] + 1
        if ready := [rid + SUFFIX for rid in tokens if computed[rid] >= prompts[rid]]:
            spans.append(span("detokenize", outputs_ms, domain="Engine", rid=ready))
    for rid, count in prompts.items():
        sizes = {"recvTokenSize=": count, "replyTokenSize=": computed[rid] - count}
        spans.append(span("httpRes", steps[-1][1] - 0.1, domain="Engine", rid=rid + SUFFIX, **sizes))
    return spans


def vllm():
    """The short requests wait in the front end: the engine is in the long step, and queues nobody."""
    shorts, last = {LONG: 1} | dict.fromkeys(SHORTS, SHORT_TOKENS), dict.fromkeys([LONG, *SHORTS], 1)
    return _vllm([(3, 2003, {LONG: LONG_TOKENS}), (2004, 2034, shorts), (2035, 2055, last)])


def vllm_chunked():
    """The short requests are scheduled soon, but beside a large chunk, so they wait in their own prefill."""
    shared, last = {LONG: LONG_TOKENS - 400} | dict.fromkeys(SHORTS, SHORT_TOKENS), dict.fromkeys([LONG, *SHORTS], 1)
    return _vllm([(3, 103, {LONG: 400}), (104, 2034, shared), (2035, 2055, last)])


def sglang_overlapped():
    """The scheduler is a step ahead: it lists the short requests while the long step still runs."""
    spans, everyone, waiting = [], [LONG, *SHORTS], {"scope#QueueName": "WAITING"}
    for place, rid in enumerate(everyone):
        sizes = {"recvTokenSize=": SHORT_TOKENS if place else LONG_TOKENS, "replyTokenSize=": 2}
        spans.append(span("httpReq", place / 2, rid=rid, bootstrap_room=None))
        spans.append(_schedule("Enqueue", 6 if place else 1, pid=2, rid=rid, **waiting))
        spans.append(_schedule("Dequeue", 7.1 if place else 2.1, pid=2, rid=rid, **waiting))
        spans.append(span("DecodeEnd", 2054.9, pid=2, rid=rid, **sizes))
    steps = [(2, 2003, "prefill", [LONG]), (7, 2034, "prefill", SHORTS), (2004, 2055, "decode", everyone)]
    for start_ms, outputs_ms, kind, ids in steps:
        batch = {"pid": 2, "rid": ids, "batch_type": kind}
        spans.append(_schedule("batchFrameworkProcessing", start_ms, start_ms + 0.2, **batch))
        spans.append(span("postprocess", outputs_ms - 0.5, outputs_ms, domain="ModelExecute", **batch))
        spans.append(span("detokenize", outputs_ms + 0.5, pid=3, rid=ids))
    return spans
