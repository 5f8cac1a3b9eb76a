"""What any release saved in the middle of a capture resumes to the result of a join that was never stopped."""

import re
from collections import Counter

import pytest

from spanjoin.processors.join import Join
from spanjoin.processors.metrics.catalog import JOIN_METRICS, Distribution
from spanjoin.processors.model.spans import MILLISECOND
from spanjoin.streams.formats import snapshot
from spanjoin.streams.formats.upgrades import UPGRADES
from tests.support.captures import BASICS, NAMES
from tests.support.deliveries import at_once, files_of, results, undisturbed
from tests.support.logs import Run
from tests.support.schema import describe
from tests.support.snapshots import FOLDER, SCHEMA

BY_OUTCOME = re.compile("finished|measured|objective|output_token|duration")
SINCE_VERSION_2 = re.compile("llm_(queue_held|step|replica_requests)")
MISREAD = [path for path in sorted(FOLDER.glob("v1.*.bin")) if path.name.split(".")[1] not in BASICS]
"""Of the captures that the release of version 1 got wrong, so that its state holds wrong figures."""
SAMPLES = [path for path in sorted(FOLDER.glob("*.bin")) if path not in MISREAD]


def resumed(path):
    name, saved, run = path.name.split(".")[1], snapshot.decode(path.read_bytes()), Run()
    run.join = Join(run.rules, saved.state)
    assert run.value("llm_requests_in_flight") > 0
    return results(at_once(files_of(name), run)), undisturbed(name)


@pytest.mark.parametrize("path", MISREAD, ids=lambda path: path.stem)
def test_a_misread_state_loses_no_request_and_spoils_none_that_comes_later(path):
    saved, ((requests, _), (all_requests, _)) = snapshot.decode(path.read_bytes()), resumed(path)
    (service,) = saved.state.services.values()
    in_flight = {own.legs[0].origin.request_id for own in service.assembly.requests.values() if own.head}
    assert in_flight <= {request["request_id"] for request in requests}
    # Replicas without a rank are numbered as they appear, and version 1 did not keep that order.
    given, expected = ([request | {"replica": None} for request in own] for own in (requests, all_requests))
    later = [request for request in expected if request["first_seen_ns"] > saved.state.stamp_ms * MILLISECOND]
    assert later
    assert [request for request in later if request not in given] == []


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_stored_snapshot_resumes_to_the_undisturbed_result(path):
    saved, ((requests, totals), (all_requests, all_totals)) = snapshot.decode(path.read_bytes()), resumed(path)
    assert [request for request in requests if request not in all_requests] == []
    assert saved.next_offset + len(requests) == len(all_requests)
    if path.name.startswith("v1."):
        totals, all_totals = (
            {key: own[key] for key in own if not SINCE_VERSION_2.search(key[0])} for own in (totals, all_totals)
        )
    if path.name.startswith("v1.mindie-hard"):  # version 1 counted its two servers of one host together
        totals, all_totals = over_replicas(totals), over_replicas(all_totals)
    if path.name.startswith("v1.vllm-pressure"):  # and it had counted as aborted those that had only `ended`
        totals, all_totals = (
            {key: own[key] for key in own if not BY_OUTCOME.search(key[0])} for own in (totals, all_totals)
        )
    assert totals == all_totals


def over_replicas(totals):
    names, summed = {metric.name: metric.labels for metric in JOIN_METRICS}, Counter()
    for (name, labels), value in totals.items():
        others = tuple(label for own, label in zip(names[name], labels, strict=True) if own != "replica")
        for part, amount in enumerate(value.counts if isinstance(value, Distribution) else [value]):
            summed[name, others, part] += amount
    return summed


def test_the_current_version_has_samples_of_every_capture():
    assert {path.name.split(".")[1] for path in FOLDER.glob(f"v{snapshot.VERSION}.*.bin")} == set(NAMES)


def test_the_classes_match_the_pinned_schema():
    """A released version's schema never changes. docs/architecture.md says how to add the next."""
    assert describe() == SCHEMA.read_text()


def test_every_earlier_version_has_an_upgrade_and_samples():
    assert set(UPGRADES) == set(range(1, snapshot.VERSION))
    assert all(list(FOLDER.glob(f"v{version}.*.bin")) for version in UPGRADES)
