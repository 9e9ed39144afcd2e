// The skeleton of every reduction; folds.py fills it in.
//
// A row is the set of points that reduce to one result. A work-group takes one chunk of a few
// rows, and `lanes` work-items share each row. Either neighbouring lanes or neighbouring rows sit
// in neighbouring work-items, whichever are neighbours in memory.
//
// A row that is too long for one launch is STAGED. Stage n takes pass n over one chunk, once it has
// merged every chunk's results of the earlier passes. Two last stages apply and finish.
$declarations

__kernel void fold($parameters, OUT(long, partials), Layout layout) {
    SEEK(partials);
    $shared
    const int item = get_local_id(0);
    const int lanes = GROUP == 1 ? 1 : layout.lanes;
    const int lane = (item >> layout.lane_shift) & (lanes - 1);
    const int chunk = GROUP_NUMBER(GROUP) / (uint)layout.tiles;
    const int tile = (int)GROUP_NUMBER(GROUP) - chunk * layout.tiles;
    const int wanted = tile * layout.slots + ((item >> layout.slot_shift) & (layout.slots - 1));

    // Work-items past the last row must reach the barriers, so they get an empty range instead.
    const bool live = wanted < layout.rows;
    const int row = min(wanted, layout.rows - 1);
    const int begin = chunk * layout.span + lane;
    const int end = live ? begin - lane + min(layout.span, layout.points - (begin - lane)) : 0;

    $prologue
    $passes
    if (!STAGED || layout.stage == APPLY) {
        $apply
    }
    if (live && lane == 0 && (!STAGED || layout.stage == FINISH)) {
        $finish
    }
}
