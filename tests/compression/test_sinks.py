"""Tracking must not be led by the few tokens with massive activations, nor by prompts."""

import tiny
import torch

from sparsexpert.calibration.hessians import track_dense
from sparsexpert.calibration.statistics import resumable_walk
from sparsexpert.calibration.walk import walk
from sparsexpert.data.batches import Example
from sparsexpert.methods.quantisation import TILES
from sparsexpert.registry import Need


def test_one_tokens_huge_gap_does_not_decide_the_drift():
    network, examples, noise, drifts = (
        tiny.network(num_hidden_layers=1),
        tiny.examples((200,)),
        torch.randn(200, 32),
        {},
    )

    def visit(block, batches):
        for sink in (1, 1000):
            for clipped in (False, True):
                sparse, dense = [batches[0].fork()], [batches[0].fork()]
                # The large gap is the last token's, so that attention carries it to no other.
                dense[0].hidden = dense[0].hidden + 0.01 * noise * torch.tensor([1] * 199 + [sink])[:, None]
                *_, last = track_dense(block, sparse, dense, TILES.needs if clipped else Need.DRIFT)
                drifts[sink, clipped] = last[block.groups[-1]].drift[block.matrices[-1].name]

    walk(network, examples, "", visit)
    usual = drifts[1, False]
    torch.testing.assert_close(drifts[1, True], usual)
    assert (drifts[1000, True] - usual).norm() < usual.norm() < 0.1 * drifts[1000, False].norm()


def test_the_first_blocks_are_not_corrected_but_the_dense_stream_passes_them():
    network, drifts = tiny.network(num_hidden_layers=8), []

    def work(block, stages):
        drifts.append([drift for stage in stages for found in stage.values() for drift in found.drift.values()])
        return {}, None

    resumable_walk(network, tiny.examples((40,)), TILES.needs, "", None, work, sequential=True)
    assert [len(found) for found in drifts] == [0] + [7] * 7
    assert max(drift.abs().max() for found in drifts for drift in found) < 1e-4  # nothing changed, so nothing drifted


def test_answers_count_eight_times_as_much_as_prompts():
    network, ids = tiny.network(num_hidden_layers=1), tiny.examples((20,))[0].ids
    x = network.blocks[0].module.input_layernorm(network.body.embed_tokens(ids)).double()
    for example, weights in (
        (Example.of_text(ids), [1.0] * 20),
        (Example(ids, torch.arange(20) >= 15), [1.0] * 14 + [8.0] * 5 + [1.0]),
    ):
        found, weights = [], torch.tensor(weights).double()
        walk(
            network,
            [example],
            "",
            lambda block, b, found=found: found.append(next(track_dense(block, b, [b[0].fork()], TILES.needs))),
        )
        (first,) = found[0].values()
        torch.testing.assert_close(
            first.inputs.hessian, (x.T * weights / weights.mean() @ x).float(), atol=1e-4, rtol=0
        )
