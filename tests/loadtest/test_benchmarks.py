"""The benchmarks' own parts. No figure is asserted."""

import shutil
from functools import partial

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("taskset"), reason="the benchmarks need Linux")


def test_every_interface_gives_the_baselines_scores_and_a_different_model_is_caught(tmp_path):
    from dinserve.bundle.reader import Bundle
    from dinserve.kernels.simd import HAS_BF16
    from dinserve.scoring.sampling import RequestSampler
    from loadtest.benchmarks import interfaces
    from loadtest.benchmarks.contenders import BASELINE, OURS, baseline, check_same_scores, ours
    from loadtest.benchmarks.model import BUNDLE, benchmark_din, build
    from loadtest.drills import variant
    from loadtest.wide.timing import cost

    build(tmp_path, benchmark_din(500, max_history=40, width=5))
    bundle = Bundle.open(tmp_path / BUNDLE)
    sampler = RequestSampler(bundle.manifest.features)
    bodies = [sampler.request(*shape) for shape in [(1, 0), (1, 40), (19, 3), (70, 33)]]
    forms = [interfaces.ROWS, interfaces.RANKING, interfaces.EXPLAIN]
    forms += [interfaces.open_inference(40), interfaces.tensorflow_serving(40)]
    with baseline(tmp_path) as peer, ours(bundle.path) as own:
        every = {BASELINE: peer, OURS: own} | {str(at): own._replace(interface=each) for at, each in enumerate(forms)}
        assert check_same_scores(every, bodies) < 1e-5
        assert min(cost({BASELINE: peer, OURS: own}, partial(sampler.request, 5, 5))) > 0
        with ours(variant(bundle, 1, tmp_path / "other").path) as other, pytest.raises(SystemExit, match="differ"):
            check_same_scores({BASELINE: peer, OURS: other}, bodies)
        if HAS_BF16:
            with ours(bundle.path, "--precision", "bf16") as half:
                assert check_same_scores({OURS: own, "bf16": half}, bodies, tolerance=2e-3) > 0


def test_a_rankers_stock_export_and_its_bundle_give_the_same_outputs(tmp_path):
    from loadtest.benchmarks.ranking_models import build, ranker
    from loadtest.rankers import beside_stock

    build("MMoE", model := ranker("MMoE"), tmp_path, again=False)
    ((_, _, _, difference),) = beside_stock(model, tmp_path, [200], seconds=1, rounds=0)
    assert difference < 1e-5
