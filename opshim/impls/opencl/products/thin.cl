// The loop for a c of very few rows (matrix-vector products, depthwise convolutions), where a tile
// would be mostly waste. BK work-items share the sums of one column and BM rows.

__kernel __attribute__((reqd_work_group_size(BN * BK, 1, 1))) void contract(
    IN_RESTRICT(T, a), IN_RESTRICT(T, b), OUT(T, c), IN(T, bias), OUT_RESTRICT(T_C, partial),
    const T_C alpha, const T_C beta, const Geometry geometry, const Grid grid) {
    const Share share = share_of(grid);
    OPEN(p, share.batch);
    const int item = get_local_id(0), lane = item % BK, j = share.left + item / BK;
    const int end = j < grid.n ? share.end : 0;

    const BRow column = b_row(&p, min(j, grid.n - 1));
    uint rows[BM];
    T_C sums[BM];
#pragma unroll
    for (int i = 0; i < BM; i++) {
        rows[i] = a_row(&p, min(share.top + i, grid.m - 1));
        sums[i] = 0;
    }
#pragma unroll 4
    for (int k = share.begin + lane; k < end; k += BK) {
        const Step step = step_at(&p, k);
        const T_C value = b_value(&p, column, step);
#pragma unroll
        for (int i = 0; i < BM; i++) sums[i] += a_value(&p, rows[i], step) * value;
    }

#if BK > 1
    __local T_C lanes[BM][BN * BK];
#pragma unroll
    for (int i = 0; i < BM; i++) lanes[i][item] = sums[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane > 0) return;
    for (int other = 1; other < BK; other++) {
#pragma unroll
        for (int i = 0; i < BM; i++) sums[i] += lanes[i][item + other];
    }
#endif

    if (j >= grid.n) return;
#pragma unroll
    for (int i = 0; i < BM; i++) {
        if (share.top + i >= grid.m) continue;
        if (grid.splits == 1) put(&p, share.top + i, j, c_column(&p, j), sums[i]);
        else PIECE(share.split, share.batch)[(share.top + i) * grid.n + j] = sums[i];
    }
}
