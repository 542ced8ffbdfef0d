"""Writes a round loop's rounds and its final model to the run folder, in simulation and in deployment.

A round's row is written after its checkpoint, so a resume writes it again and no row tells of a round that a
kill could undo.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from fedsim.clock import SECOND
from fedsim.results.recorder import Recorder
from fedsim.runtime.round_loop import RoundLoop


async def record_rounds(
    loop: RoundLoop, recorder: Recorder, checkpoint: Callable[[bool], Awaitable[None]]
) -> str:
    """Run the loop to its end, and return the status. `checkpoint` is told whether a round has closed."""
    async for closings in loop.rounds():
        for closed, closer in closings:
            recorder.add_closing(closed, closer)
        await checkpoint(bool(closings))
        if loop.status is None:  # the last row waits for the bytes of the attempts that the end cuts short
            _record_row(loop, recorder)
            if recorder.stop:
                loop.status = "finished"
                await checkpoint(True)
    assert loop.status is not None
    return loop.status


def _record_row(loop: RoundLoop, recorder: Recorder) -> None:
    attempts = loop.attempt_tracker
    if row := loop.round_tracker.take_row(attempts.bytes_up, attempts.bytes_down):
        recorder.add_round(row)


async def conclude(loop: RoundLoop, recorder: Recorder, now: int, totals: dict[str, Any]) -> dict[str, Any]:
    """Call once the attempts in flight have been cut. Saves the model, and returns the summary."""
    setup = loop.setup
    tracker = loop.round_tracker
    why = f": {recorder.stop}".rstrip(": .")
    stopped = [f"A callback stopped the run after round {tracker.rounds:,}{why}."] if recorder.stop else []
    await tracker.evaluate()
    _record_row(loop, recorder)
    digest = setup.learning.save(tracker.pipeline, recorder.folder)
    metrics = tracker.metrics | tracker.scores
    for stage in tracker.pipeline.stages:
        metrics |= stage.metrics()
    work = setup.work_by_tier()
    return {
        "status": loop.status,
        "rounds": tracker.rounds,
        "virtual_seconds": now / SECOND,
        "wall_seconds": tracker.wall,
        "updates": tracker.updates,
        **totals,
        "accuracy": metrics.get("accuracy"),
        "model_sha256": digest,
        "epsilon": metrics.get("epsilon"),
        "metrics": metrics,
        "model_bytes": setup.workload.model_bytes,
        "flops_per_example": setup.workload.flops_per_example,
        **({} if set(work.values()) == {1} else {"work_by_tier": work}),
        **setup.learning.describe(),
        "notes": setup.notes() + stopped,
    }
