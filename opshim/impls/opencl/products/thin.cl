// The loop for a c of very few rows (matrix-vector products, depthwise convolutions), where a tile
// would be mostly waste. BK work-items share the sums of TN columns and BM rows.

#define TEAMS (BN / TN)
#define UNROLLED _Pragma("unroll") for
#define EACH_SUM UNROLLED(int i = 0; i < BM; i++) UNROLLED(int j = 0; j < TN; j++)

static inline void deliver(const Problem *p, const Grid grid, const Share share,
                           __global T_C *partial, const int i, const int j, const T_C sum) {
    if (i >= grid.m || j >= grid.n) return;
    if (grid.splits == 1) put(p, i, j, c_column(p, j), sum);
    else PIECE(share.split, share.batch)[i * grid.n + j] = sum;
}

__kernel __attribute__((reqd_work_group_size(TEAMS * BK, 1, 1))) void contract(
    IN_RESTRICT(TA, a), IN_RESTRICT(TB, b), OUT(TC, c), IN(TD, bias), OUT_RESTRICT(T_C, partial),
    const T_C alpha, const T_C beta, const Geometry geometry, const Grid grid) {
    SEEK(a); SEEK(b); SEEK(c); SEEK(bias); SEEK(partial);
    const Share share = share_of(grid);
    OPEN(p, share.batch);
    const int item = get_local_id(0), lane = item % BK, left = share.left + item / BK;
    const int end = left < grid.n ? share.end : 0;

    uint rows[BM];
    BRow columns[TN];
    T_C sums[BM][TN];
    UNROLLED(int i = 0; i < BM; i++) rows[i] = a_row(&p, min(share.top + i, grid.m - 1));
    UNROLLED(int j = 0; j < TN; j++) columns[j] = b_row(&p, min(left + j * TEAMS, grid.n - 1));
    EACH_SUM sums[i][j] = 0;
#if TN == 1
#pragma unroll 4
#else
#pragma unroll 2
#endif
    for (int k = share.begin + lane; k < end; k += BK) {
        const Step step = step_at(&p, k);
        T_C values[TN];
        UNROLLED(int j = 0; j < TN; j++) values[j] = b_value(&p, columns[j], step);
        UNROLLED(int i = 0; i < BM; i++) {
            const T_C factor = a_value(&p, rows[i], step);
            UNROLLED(int j = 0; j < TN; j++) sums[i][j] += factor * values[j];
        }
    }

#if BK == 1
    EACH_SUM deliver(&p, grid, share, partial, share.top + i, left + j * TEAMS, sums[i][j]);
#else
    // The padding puts each sum's lanes in other banks of local memory.
    __local T_C lanes[BM * TN][TEAMS * BK + 1];
    EACH_SUM lanes[i * TN + j][item] = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    // PoCL miscompiles nested loops here unless all work-items go round equally often.
    for (int first = 0; first < BM * TN; first += BK) {
        const int cell = min(first + lane, BM * TN - 1);
        T_C sum = 0;
        for (int other = 0; other < BK; other++) sum += lanes[cell][item - lane + other];
        if (cell != first + lane) continue;
        deliver(&p, grid, share, partial, share.top + cell / TN, left + cell % TN * TEAMS, sum);
    }
#endif
}
