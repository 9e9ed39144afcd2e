// One pass over a row. It leaves the row's state in every lane.
State$n state$n = start$n();
if (SPLITS && layout.stage == MERGE_PARTIALS) {
    for (int point = begin; point < end; point += lanes)
        state$n = merge$n(state$n, ((__global State$n *)partials)[point * layout.rows + row]);
} else {
    $accumulate
}
#if GROUP > 1
shared$n[item] = state$n;
barrier(CLK_LOCAL_MEM_FENCE);
for (int reach = lanes >> 1; reach > 0; reach >>= 1) {
    if (lane < reach) {
        state$n = merge$n(state$n, shared$n[item + (reach << layout.lane_shift)]);
        shared$n[item] = state$n;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
state$n = shared$n[item - (lane << layout.lane_shift)];
#endif
if (SPLITS && layout.stage == WRITE_PARTIALS) {
    if (live && lane == 0) ((__global State$n *)partials)[chunk * layout.rows + row] = state$n;
    return;
}
$publish
