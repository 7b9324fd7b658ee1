"""Request metrics, against prometheus_client's own histogram."""

import random

import prometheus_client
import pytest

from ekiden.frontend.activity import Activity
from ekiden.frontend.metrics import RequestMetrics
from ekiden.protocol.requests import Output
from ekiden.router.trace import RequestTrace


def samples(families, name):
    family = next(family for family in families if family.name == name)
    return {
        (sample.name, sample.labels.get("le")): sample.value
        for sample in family.samples
        if not sample.name.endswith("_created")
    }


def test_the_inter_token_histogram_counts_every_gap_of_every_choice():
    name = "ekiden_inter_token_latency_seconds"
    buckets = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
    expected = prometheus_client.Histogram(name, "", buckets=buckets, registry=None)
    metrics, rng = RequestMetrics(Activity(0, split=False)), random.Random(0)
    for request in "abc":
        metrics.start(RequestTrace(request, 1, 0))
    now, last = 0.0, {}
    for _ in range(300):
        now += rng.choice([0, 2**-8, 2**-5, 0.25, 1, 300])  # exact, and some on a bucket's edge
        batch = [(rng.choice("abc"), rng.randrange(2)) for _ in range(rng.randint(1, 8))]
        metrics.observe([Output(request, choice, 0, (1,)) for request, choice in batch], now)
        for stream in batch:
            if stream in last:
                expected.observe(now - last[stream])
            last[stream] = now
    assert samples(metrics.collect(), name) == pytest.approx(samples(expected.collect(), name))
