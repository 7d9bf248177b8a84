"""Runs jobs on the card. A job is cut into pieces, whose draws are the same however it is cut."""

from typing import Any

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.data.timeline import ragged_range
from pkfilter.filters.grid import Floats
from pkfilter.filters.launch import NO_ANCHORS, NO_OUTPUT, NO_PROPOSALS, Jobs, Launcher
from pkfilter.filters.records import LAPLACE, N_SUMMARIES, Anchors, Output, Proposals
from pkfilter.gpu.card import open_card
from pkfilter.gpu.packing import BLOCK, WARP, Blank, kinds_of, lay_out, pack, view

_WIDTH = 2  # an antithetic pair
_PER_PASS = 4
_GUIDED_DRAWS = 16  # the least in a piece that must first linearise, which costs about as much
_THREADS = 2**17  # in a launch: a few times what a large card runs at once
# Work is in lane-steps. One thread of a card takes them about a hundred times slower than a core does.
_LONGEST_PIECE = 50_000  # which bounds the wait after Ctrl-C
_LONGEST_DRAW = 2_000_000  # a draw cannot be cut, so a longer one runs on the CPU
_FEWEST_SEARCHES = 1024  # nor can a mode search, and fewer than these end sooner on the CPU


class CudaLauncher(Launcher):
    """Where a job runs never depends on the number of threads or on the card's memory, so neither does a result."""

    def run(
        self,
        jobs: Jobs,
        values: Floats,
        anchors: Anchors = NO_ANCHORS,
        proposals: Proposals = NO_PROPOSALS,
        out: Output = NO_OUTPUT,
    ) -> Floats:
        searches = jobs["stop"] == 0
        stays = searches & (searches.sum() < _FEWEST_SEARCHES) | (self._draw_cost(jobs) > _LONGEST_DRAW)
        summaries = np.zeros((len(jobs), N_SUMMARIES))
        if not stays.all():
            summaries[~stays] = self._run_on_card(
                jobs[~stays] if stays.any() else jobs, values, anchors, proposals, out
            )
        if stays.any():
            summaries[stays] = super().run(jobs[stays], values, anchors, proposals, out)
        return summaries

    def pieces(self, jobs: Jobs) -> Indices:
        """[piece, (job, start, stop)]: of equal work, and enough of them to fill the card if the draws allow."""
        draws, cost = jobs["stop"] - jobs["start"], self._draw_cost(jobs)
        work = min(float(draws @ cost) / _THREADS, _LONGEST_PIECE)
        unit = np.where(jobs["particles"] > 1, 1, np.where(jobs["anchor"] >= 0, _GUIDED_DRAWS, _PER_PASS))
        length = unit * np.maximum(np.ceil(work / (cost * unit)), 1).astype(np.int64)
        length = np.where(jobs["iterations"] > 0, np.maximum(draws, 1), length)  # a search writes to its anchor
        counts = np.maximum(-(-draws // length), 1)
        job = np.repeat(np.arange(len(jobs)), counts)
        start = jobs["start"][job] + ragged_range(counts) * length[job]
        return np.column_stack([job, start, np.minimum(start + length[job], jobs["stop"][job])])

    def groups(
        self, jobs: Jobs, pieces: Indices, values: Floats, anchors: Anchors, proposals: Proposals, out: Output
    ) -> tuple[list[Any], list[Any]]:
        """The arrays that a launch sends, and those of each thread, in the order that `thread.run_piece` has them."""
        sizes = self.sizes(jobs, _WIDTH, _PER_PASS)
        work = (jobs, pieces, values, self.compiled.addresses, sizes.cursor, sizes.inputs)
        scratch = (Blank(sizes.lanes), Blank((sizes.n_inputs,)), Blank(sizes.ancestors, np.dtype(np.int32)))
        return [work, proposals, anchors, out], [scratch, tuple(map(Blank, sizes.tape))]

    def _run_on_card(self, jobs: Jobs, values: Floats, anchors: Anchors, proposals: Proposals, out: Output) -> Floats:
        card, pieces = open_card(), self.pieces(jobs)
        out = out._replace(summaries=np.zeros((len(pieces), N_SUMMARIES)))
        sent, own = self.groups(jobs, pieces, values, anchors, proposals, out)
        kernel = card.kernel(self.compiled, tuple(map(kinds_of, [self.course, *sent, *own])))
        (sent_places, size), (own_places, per_warp) = lay_out(sent), lay_out(own, WARP)
        written = _written(jobs, anchors, out, *sent_places[2:])
        with card.workspace() as space:
            resident, course_places = card.resident(self.grid, self.course, space.stream)
            space.reserve_exchange(size)
            pack(space.staged, sent, sent_places)
            space.exchange[:size].copy_to_device(space.staged[:size], space.stream)
            threads = WARP * space.reserve_scratch(-(-min(len(pieces), _THREADS) // WARP), per_warp)
            memory = (resident, space.exchange, space.scratch, per_warp, (course_places, *sent_places, *own_places))
            for first in range(0, len(pieces), threads):
                last = min(first + threads, len(pieces))
                kernel[-(-(last - first) // BLOCK), BLOCK, space.stream](first, last, *memory)
                space.stream.synchronize()
            start = min(place[0] for _, place in written)
            space.exchange[start:size].copy_to_host(space.staged[start:size], space.stream)
            space.stream.synchronize()
            for array, place in written:
                array[...] = view(space.staged, place, array.dtype)
        firsts = np.searchsorted(pieces[:, 0], np.arange(len(jobs)))
        summaries = np.add.reduceat(out.summaries, firsts)
        summaries[:, LAPLACE] = out.summaries[firsts, LAPLACE]
        return summaries


def _written(jobs: Jobs, anchors: Anchors, out: Output, anchor_places: Any, out_places: Any) -> list[tuple[Any, Any]]:
    """The arrays that the jobs may change, with their places. The widths are only read, and may be the modes."""
    written = [pair for pair in zip(out, out_places, strict=True) if pair[0].size and pair[0].flags.writeable]
    if ((jobs["iterations"] > 0) | (jobs["stop"] == 0) | (jobs["terms"] >= 0)).any():
        named = zip(Anchors._fields, anchors, anchor_places, strict=True)
        written += [(array, place) for name, array, place in named if name != "widths" and array.size]
    return written
