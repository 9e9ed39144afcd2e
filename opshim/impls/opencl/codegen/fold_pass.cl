// One pass over a row. It leaves the row's state in every lane.
State$n state$n = start$n();
__global State$n *pieces$n = (__global State$n *)(partials + $n * layout.room);
if (STAGED ? layout.stage > $n : SPLITS && layout.stage == MERGE_PARTIALS) {
    for (int piece = lane; piece < (live ? layout.chunks : 0); piece += lanes)
        state$n = merge$n(state$n, pieces$n[piece * layout.rows + row]);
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
if (STAGED ? layout.stage == $n : SPLITS && layout.stage == WRITE_PARTIALS) {
    if (live && lane == 0) pieces$n[chunk * layout.rows + row] = state$n;
    return;
}
$publish
