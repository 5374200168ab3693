"""Hypothesis tries each property on the same few programs in every run, and on more in the slow tests."""

import properties
import pytest

hypothesis = pytest.importorskip("hypothesis")
strategies = hypothesis.strategies

EXAMPLES = [8, pytest.param(60, marks=pytest.mark.slow)]


def try_on(machine, property_, examples):
    # Each attempt at shrinking compiles a kernel, which the quick tests have no time for.
    phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * (examples != EXAMPLES[0])]

    @hypothesis.seed(f"{property_.__name__} {machine}")
    @hypothesis.settings(
        max_examples=examples,
        phases=phases,
        deadline=None,
        database=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    @hypothesis.given(strategies.data())
    def holds(data):
        try:
            property_(
                machine, lambda options: options[data.draw(strategies.sampled_from(range(len(options))))]
            )
        except properties.Refused:
            hypothesis.reject()

    holds()


@pytest.mark.parametrize("examples", EXAMPLES)
@pytest.mark.parametrize("property_", properties.EVERYWHERE, ids=lambda property_: property_.__name__)
@pytest.mark.sampled
def test_random_programs(machine, property_, examples):
    try_on(machine, property_, examples)


@pytest.mark.parametrize("examples", EXAMPLES)
def test_default_schedules_need_no_scratch_memory(simulated, examples):
    try_on(simulated, properties.default_schedules_need_no_scratch_memory, examples)
