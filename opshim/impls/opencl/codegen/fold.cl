// The skeleton of every reduction; folds.py fills it in.
//
// A row is the set of points that reduce to one result. A work-group takes one chunk of a few
// rows, and `lanes` work-items share each row. Either neighbouring lanes or neighbouring rows sit
// in neighbouring work-items, whichever are neighbours in memory.
$declarations

__kernel void fold($parameters, OUT(long, partials), Layout layout) {
    SEEK(partials);
    $shared
    const int item = get_local_id(0);
    const int lanes = GROUP == 1 ? 1 : layout.lanes;
    const int lane = (item >> layout.lane_shift) & (lanes - 1);
    const int chunk = (uint)get_group_id(0) / (uint)layout.tiles;
    const int tile = (int)get_group_id(0) - chunk * layout.tiles;
    const int wanted = tile * layout.slots + ((item >> layout.slot_shift) & (layout.slots - 1));

    // Work-items past the last row must reach the barriers, so they get an empty range instead.
    const bool live = wanted < layout.rows;
    const int row = min(wanted, layout.rows - 1);
    const int begin = chunk * layout.span + lane;
    const int end = live ? begin - lane + min(layout.span, layout.points - (begin - lane)) : 0;

    $prologue
    $passes
    $apply
    if (live && lane == 0) {
        $finish
    }
}
