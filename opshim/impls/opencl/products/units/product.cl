// The loop of contraction.cl for matrix units. A work-group makes a BM x BN tile of c, and each of
// its teams TM x TN * LANES of that. Slabs of BK steps go round STAGES places in local memory, and
// one barrier serves each.
//
// Both operands are 16-bit, and are read in aligned chunks of 8 elements, along k or across it.

#define TEAM_N (TN * LANES)
#define TEAMS_M (BM / TM)
#define TEAMS_N (BN / TEAM_N)
#define ITEMS (TEAMS_M * TEAMS_N * LANES)
#define STAGE ((BM + BN) * BK / 8)
#define A_SIZE BM
#define B_SIZE BN
#define A_START 0
#define B_START (BM * BK / 8)

// NEIGHBOURS work-items copy consecutive chunks of a line of operand X, and each has COUNT chunks.
#define LARGER(x, y) ((x) > (y) ? (x) : (y))
#define COUNT(X) (X##_SIZE * BK / 8 / ITEMS)
#define WIDTH(X) ((X##_ALONG_K ? BK : X##_SIZE) / 8)
#define NEIGHBOURS(X) (X##_ALONG_K || WIDTH(X) < 8 ? WIDTH(X) : LARGER(8, ITEMS / BK))
#define IN_LINE(X) (WIDTH(X) / NEIGHBOURS(X))
#define LINE(X, r) (item / NEIGHBOURS(X) + (r) / IN_LINE(X) * (ITEMS / NEIGHBOURS(X)))
#define CHUNK(X, r) (item % NEIGHBOURS(X) + (r) % IN_LINE(X) * NEIGHBOURS(X))
#define ROW(X, r) (int)(X##_ALONG_K ? LINE(X, r) : 8 * CHUNK(X, r))
#define STEP(X, r) (int)(X##_ALONG_K ? 8 * CHUNK(X, r) : LINE(X, r))
#define TARGET(X, r, stage) \
    (slabs + (stage) + X##_START + chunk_at(LINE(X, r), CHUNK(X, r), WIDTH(X)))
#define EACH(X) UNROLLED(int r = 0; r < COUNT(X); r++)

// What lies past an edge is not read, and counts as zero. A chunk that crosses the edge ends within
// its line's pitch: in zeros along k, and across k in rows whose sums are never stored.
#define A_CHUNK a - a_at_, A_rows[r] + a_step(&p, step), (share.top + ROW(A, r) < grid.m)
#define B_CHUNK                                 \
    b - b_at_, b_offset(&p, B_rows[r], step), \
        (share.left + ROW(B, r) < grid.n) & b_exists(&p, B_rows[r], step)
#define FETCH_OPERAND(X, first, stage)                                                  \
    EACH(X) {                                                                           \
        const int k = (first) + STEP(X, r);                                             \
        const Step step = step_at(&p, k);                                               \
        start_copy(&X##_pending[r], TARGET(X, r, stage), X##_CHUNK & (k < share.end)); \
    }
#define FETCH(first, stage) \
    FETCH_OPERAND(A, first, stage) FETCH_OPERAND(B, first, stage) end_copies()
#define LAND(stage)                                        \
    EACH(A) land_copy(&A_pending[r], TARGET(A, r, stage)); \
    EACH(B) land_copy(&B_pending[r], TARGET(B, r, stage)); \
    await_copies(STAGES - 2);                              \
    barrier(CLK_LOCAL_MEM_FENCE)

#define SLAB(X) (Slab){slabs + stage + X##_START, WIDTH(X), X##_ALONG_K}
#define EACH_I UNROLLED(int i = 0; i < TM / 16; i++)
#define EACH_J UNROLLED(int j = 0; j < TEAM_N / 16; j++)
#define TAKE(side, step)                                                     \
    EACH_I left[side][i] = load_left(team, SLAB(A), y * TM + 16 * i, step);  \
    EACH_J right[side][j] = load_right(team, SLAB(B), x * TEAM_N + 16 * j, step)

// Sums leave through local memory, 16 rows of each team at a time, so that stores are whole lines.
#define STRIP (16 * TEAMS_M)
#define PITCH (BN + 8)
#define STRIP_ROW(r) (share.top + (r) / 16 * TM + 16 * strip + (r) % 16)
#define BIAS(i, j) READ(TD, p.bias, (uint)bias_offset(&p, i, j))
#define BIAS4(i) (float4)(BIAS(i, j), BIAS(i, j + 1), BIAS(i, j + 2), BIAS(i, j + 3))

INLINE void store_four(__global TC *to, const float4 v) {
#if TC_SIZE == 2
    *(__global uint2 *)to = (uint2)(pair_of(v.x, v.y), pair_of(v.z, v.w));
#else
    *(__global float4 *)to = AS_T4(TC, v);
#endif
}

TEAM_KERNEL __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void contract(
    IN_RESTRICT(TA, a), IN_RESTRICT(TB, b), OUT(TC, c), IN(TD, bias), OUT_RESTRICT(T_C, partial),
    const T_C alpha, const T_C beta, const Geometry geometry, const Grid grid) {
    SEEK(a); SEEK(b); SEEK(c); SEEK(bias); SEEK(partial);
    DECLARE_CHUNKS(slabs, LARGER(STAGES * STAGE, STRIP * PITCH / 4));
    JOIN(team);
    const uint item = get_local_id(0), x = item / LANES % TEAMS_N, y = item / LANES / TEAMS_N;
    const Share share = share_of(grid);
    OPEN(p, share.batch);

    uint A_rows[COUNT(A)];
    BRow B_rows[COUNT(B)];
    Pending A_pending[COUNT(A)], B_pending[COUNT(B)];
    EACH(A) A_rows[r] = a_row(&p, share.top + ROW(A, r));
    EACH(B) B_rows[r] = b_row(&p, share.left + ROW(B, r));

    Left left[2][TM / 16];
    Right right[2][TEAM_N / 16];
    Sums sums[TM / 16][TEAM_N / 16];
    EACH_I EACH_J CLEAR(sums[i][j]);

    uint stage = 0;
    UNROLLED(int s = 0; s < STAGES - 1; s++) { FETCH(share.begin + s * BK, s * STAGE); }
    LAND(0);
    FETCH(share.begin + (STAGES - 1) * BK, (STAGES - 1) * STAGE);
    TAKE(0, 0);
#pragma unroll 1
    for (int first = share.begin; first < share.end; first += BK) {
        UNROLLED(int part = 0; part < BK / 16 - 1; part++) {
            TAKE((part + 1) % 2, 16 * (part + 1));
            EACH_I EACH_J multiply_add(team, &sums[i][j], left[part % 2][i], right[part % 2][j]);
        }
        // The slab's last fragments are in registers by now, so its place can be filled again.
        const uint spent = stage;
        stage = stage == (STAGES - 1) * STAGE ? 0 : stage + STAGE;
        LAND(stage);
        TAKE(0, 0);
        FETCH(first + STAGES * BK, spent);
        EACH_I EACH_J multiply_add(team, &sums[i][j], left[1][i], right[1][j]);
    }
    await_copies(0);

    // A work-item keeps to one column of c, or to four if they can be stored at once.
    __local float *staged = (__local float *)slabs;
    const bool by_four = grid.splits > 1 ? grid.n % 4 == 0 : grid.c_width == 4;
    const int place = by_four ? item % (BN / 4) * 4 : item % BN, j = share.left + place;
    const int column = c_column(&p, j), end = j < grid.n ? grid.m : 0;
    __global float *piece = PIECE(share.split, share.batch) + j;
    const bool per_column = beta != 0 && !bias_offset(&p, 1, 0), per_row = !bias_offset(&p, 0, 1);
    const float4 of_column = per_column && by_four && end ? beta * BIAS4(0) : (float4)(0.0f);
#pragma unroll 1
    for (int strip = 0; strip < TM / 16; strip++) {
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_J UNROLLED(int e = 0; e < SUMS; e++) {
            const uint row = 16 * y + OWN_ROW(team.lane, SUM_SLOT(e));
            staged[row * PITCH + x * TEAM_N + 16 * j + SUM_COLUMN(team.lane, e)] = sums[0][j].e[e];
        }
        // The next strip moves up. Choosing one by a variable would put all sums in memory.
        EACH_I if (i) EACH_J sums[i - 1][j] = sums[i][j];
        barrier(CLK_LOCAL_MEM_FENCE);
        if (by_four) {
#pragma unroll 2
            for (uint done = 0; done < STRIP; done += 4 * ITEMS / BN) {
                const uint r = done + item / (BN / 4);
                const int i = STRIP_ROW(r);
                float4 v = *(__local float4 *)(staged + r * PITCH + place);
                if (i >= end) continue;
                if (grid.splits > 1) {
                    *(__global float4 *)(piece + (uint)(i * grid.n)) = v;
                    continue;
                }
                v = alpha * v + of_column;
                if (beta != 0 && !per_column)
                    v += beta * (per_row ? (float4)(BIAS(i, 0)) : BIAS4(i));
                store_four(p.c + (uint)(c_row(&p, i) + column), v);
            }
        } else {
#pragma unroll 2
            for (uint done = 0; done < STRIP; done += ITEMS / BN) {
                const uint r = done + item / BN;
                const int i = STRIP_ROW(r);
                if (i >= end) continue;
                if (grid.splits > 1) piece[(uint)(i * grid.n)] = staged[r * PITCH + place];
                else put(&p, i, j, column, staged[r * PITCH + place]);
            }
        }
    }
}
