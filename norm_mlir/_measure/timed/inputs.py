"""Makes the tensors of a case of either generator, and what checks results on them."""

from norm_mlir._measure.cases import AnyCase, Case
from norm_mlir._measure.linear_cases import LinearCase
from norm_mlir._measure.timed.attention import AttentionSample, attention_operands
from norm_mlir._measure.timed.linear import LinearSample, linear_operands
from norm_mlir._measure.timed.operands import Sample, Tensors, random_operands
from norm_mlir._measure.timed.timing import Stopwatch

AnySample = Sample | AttentionSample | LinearSample


def inputs_of(case: AnyCase, watch: Stopwatch) -> tuple[list[Tensors], AnySample]:
    """Returns enough sets of operands to exceed the cache, and the check for the first."""
    count = range(watch.sets(case.bytes_moved))
    if isinstance(case, Case):
        sets: list[Tensors] = [random_operands(case, watch.device) for _ in count]
        return sets, Sample(case, sets[0])
    if isinstance(case, LinearCase):
        sets = [linear_operands(case, watch.device) for _ in count]
        return sets, LinearSample(case, sets[0])
    sets = [attention_operands(case, watch.device) for _ in count]
    return sets, AttentionSample(case, sets[0])
