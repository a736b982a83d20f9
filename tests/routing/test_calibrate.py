import random

from mera.routing.calibrate import Routing, Trial, fit_routing
from mera.routing.router import features
from tests.helpers import request


def trials(is_right):
    rng = random.Random(0)
    texts = [f"{rng.choice(['track', 'compute'])} order {n}" for n in range(400)]
    rights = [is_right(text, rng) for text in texts]
    return [
        Trial(text, request(text), "s", -rng.random() - (not right), right)
        for text, right in zip(texts, rights, strict=True)
    ]


def tried(routing, text):
    return routing.router.score(features(request(text), "s")) >= routing.points[0].min_router_score


def test_the_router_skips_what_this_student_gets_wrong():
    routing = fit_routing(trials(lambda text, _: "track" in text), 0.01, 0.1)
    assert tried(routing, "track order 9000")
    assert not tried(routing, "compute order 9000")


def test_the_router_skips_nothing_where_the_input_says_nothing():
    routing = fit_routing(trials(lambda _, rng: rng.random() < 0.7), 0.01, 0.1)
    assert tried(routing, "track order 9000")
    assert tried(routing, "compute order 9000")


def test_points_run_from_safest_to_cheapest():
    points = fit_routing(trials(lambda _, rng: rng.random() < 0.7), 0.01, 0.1).points
    thresholds = [point.min_confidence for point in points]
    assert len(points) == 100
    assert thresholds == sorted(thresholds, reverse=True)
    assert len({point.min_router_score for point in points}) == 1


def test_a_student_with_no_usable_answer_has_no_points():
    assert fit_routing([Trial("t", request("a"), "s", None, False)], 0.01, 0.1) == Routing()
