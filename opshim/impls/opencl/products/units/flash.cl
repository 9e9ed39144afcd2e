// Attention on matrix units, whose weights never leave the registers, after FlashAttention-2.
//
// Each team owns 16 rows of one head, and its work-group walks over the other side WALKED rows at
// a time. Going forward, and for the queries' gradient, it owns queries and walks over keys and
// values. For the other two gradients it owns keys, and walks over queries and the output's
// gradient. So each result has one writer, and no sum needs atomics.

#define FORWARD 0
#define OF_QUERIES 1
#define OF_KEYS 2

#define ITEMS (TEAMS * LANES)
#define OWNED (16 * TEAMS)
#define WIDTH (FEATURES / 8)
#define BLOCK (WALKED * WIDTH)
#define COPIES (BLOCK / ITEMS)
#define EXP(v) power_of_two((v) * M_LOG2E_F)
#define EACH_DEPTH UNROLLED(int d = 0; d < FEATURES / 16; d++)
#define EACH_PART UNROLLED(int j = 0; j < WALKED / 16; j++)
#define EACH_SUM UNROLLED(int e = 0; e < SUMS; e++)
#define EACH_SLOT UNROLLED(int r = 0; r < ROWS; r++)
#define EACH_COPY UNROLLED(int r = 0; r < COPIES; r++)
#define EACH_PEER UNROLLED(int far = PEER_DISTANCE; far < PEERS * PEER_DISTANCE; far *= 2)

typedef struct { int sample, head, row; } Strides;

typedef struct {
    int heads, queries, keys, features, causal, wide_mask, mask_key;
    Strides mask, query, key, value, out, grad, result, of_value;
} Shape;

// One head's matrix.
typedef struct {
    __global ushort *data;
    int stride, count, features;
} Rows;

#define START(strides) (matrix / s.heads * s.strides.sample + matrix % s.heads * s.strides.head)
#define ROWS_OF(x, count) (Rows){(__global ushort *)x + START(x), s.x.row, count, s.features}
#define WORD(rows, row, feature) \
    (*(__global uint *)(rows.data + (uint)((row) * rows.stride + feature)))

INLINE void load_owned(const Team team, Left *to, const Rows rows, const int own) {
    EACH_DEPTH UNROLLED(int w = 0; w < LEFT_WORDS; w++) {
        const int row = min(own + (int)OWN_ROW(team.lane, LEFT_SLOT(w)), rows.count - 1);
        const int feature = 16 * d + LEFT_STEP(team.lane, w);
        const uint word = WORD(rows, row, min(feature, rows.features - 2));
        to[d].w[w] = feature < rows.features ? word : 0;
    }
}

INLINE void store_owned(const Team team, Sums *sums, const float *factors, const Rows rows,
                        const int own) {
    EACH_DEPTH {
        EACH_SUM sums[d].e[e] *= factors[SUM_SLOT(e)];
        const Left words = as_left(team, sums[d]);
        UNROLLED(int w = 0; w < LEFT_WORDS; w++) {
            const int row = own + OWN_ROW(team.lane, LEFT_SLOT(w));
            const int feature = 16 * d + LEFT_STEP(team.lane, w);
            if (row < rows.count && feature < rows.features) WORD(rows, row, feature) = words.w[w];
        }
    }
}

#define LINE(r) (get_local_id(0) / WIDTH + (r) * (ITEMS / WIDTH))
#define CHUNK (get_local_id(0) % WIDTH)
#define TARGET(block, r) ((block) + chunk_at(LINE(r), CHUNK, WIDTH))

INLINE void fetch(Pending *pending, __local uint4 *block, const Rows rows, const int first) {
    EACH_COPY {
        const int row = first + LINE(r), feature = 8 * CHUNK;
        const bool exists = (row < rows.count) & (feature < rows.features);
        start_copy(pending + r, TARGET(block, r), rows.data, row * rows.stride + feature, exists);
    }
}

// The dot product of each owned row with each walked one.
INLINE void dots(const Team team, Sums *sums, const Left *owned, __local uint4 *block) {
    const Slab walked = {block, WIDTH, true};
    EACH_PART CLEAR(sums[j]);
    EACH_DEPTH EACH_PART
        multiply_add(team, sums + j, owned[d], load_right(team, walked, 16 * j, 16 * d));
}

// Adds to each owned row the walked rows, each times its weight.
INLINE void mix_in(const Team team, Sums *sums, const Sums *weights, __local uint4 *block) {
    const Slab walked = {block, WIDTH, false};
    EACH_PART {
        const Left left = as_left(team, weights[j]);
        EACH_DEPTH multiply_add(team, sums + d, left, load_right(team, walked, 16 * d, 16 * j));
    }
}

INLINE float2 floats_of(const uint word) {
#if BFLOAT
    return as_float2((uint2)(word << 16, word & 0xffff0000));
#else
    return vload_half2(0, (const half *)&word);
#endif
}

// The query and the key of sum e in part j, and the nearest ones that exist.
#define OWN(slot) (own + (int)OWN_ROW(team.lane, slot))
#define OTHER (first + 16 * j + (int)SUM_COLUMN(team.lane, e))
#define QUERY (PASS == OF_KEYS ? OTHER : OWN(SUM_SLOT(e)))
#define KEY (PASS == OF_KEYS ? OWN(SUM_SLOT(e)) : OTHER)
#define REAL_QUERY min(QUERY, s.queries - 1)
#define REAL_KEY min(KEY, s.keys - 1)
#define MASK_AT (uint)(mask_start + REAL_QUERY * s.mask.row + REAL_KEY * s.mask_key)
#define DROPOUT (kept[(uint)((before + REAL_QUERY) * s.keys + REAL_KEY)] ? boost : 0.0f)

// `result` is the output, or the gradient of what is owned. As on the CPU, a query that sees no
// key gets an output and a logsumexp of zero. OF_QUERIES leaves `expected` for OF_KEYS.
TEAM_KERNEL __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void attend(
    IN_RESTRICT(T, query), IN_RESTRICT(T, key), IN_RESTRICT(T, value), IN_RESTRICT(T, out),
    IN_RESTRICT(T, grad), OUT_RESTRICT(T, result), OUT_RESTRICT(T, of_value), IN_RESTRICT(T, mask),
    IN_RESTRICT(uchar, kept), OUT_RESTRICT(float, logsumexp), OUT_RESTRICT(float, expected),
    const float scale, const float boost, const Shape s) {
    SEEK(query); SEEK(key); SEEK(value); SEEK(out); SEEK(grad); SEEK(result); SEEK(of_value);
    SEEK(kept); SEEK(logsumexp); SEEK(expected);
    DECLARE_CHUNKS(blocks, 4 * BLOCK);
    JOIN(team);
    // Causal work-groups with the longest walks start first.
    const int count = PASS == OF_KEYS ? s.keys : s.queries;
    const uint shares = (count + OWNED - 1) / OWNED, group = GROUP_NUMBER(ITEMS);
    const int matrix = group / shares, before = matrix * s.queries;
    const int top = (PASS == OF_KEYS ? group % shares : shares - 1 - group % shares) * OWNED;
    const int own = top + get_local_id(0) / LANES * 16, mask_start = mask_at_ + START(mask);
#if PASS == OF_KEYS
    const Rows owned = ROWS_OF(key, s.keys), also_owned = ROWS_OF(value, s.keys);
    const Rows walked = ROWS_OF(query, s.queries), also_walked = ROWS_OF(grad, s.queries);
    const int begin = s.causal ? top : 0, end = s.queries;
#else
    const Rows owned = ROWS_OF(query, s.queries), also_owned = ROWS_OF(grad, s.queries);
    const Rows walked = ROWS_OF(key, s.keys), also_walked = ROWS_OF(value, s.keys);
    const int begin = 0, end = s.causal ? min(s.keys, top + OWNED) : s.keys;
#endif

    Pending pending[2][COPIES];
    fetch(pending[0], blocks, walked, begin);
    fetch(pending[1], blocks + BLOCK, also_walked, begin);
    end_copies();

    Left rows[FEATURES / 16];
    Sums sums[FEATURES / 16];
    float factors[ROWS];
    load_owned(team, rows, owned, own);
    EACH_DEPTH CLEAR(sums[d]);
#if PASS == FORWARD
    float most[ROWS], shift[ROWS], total[ROWS];
    EACH_SLOT most[r] = -INFINITY, shift[r] = total[r] = 0;
#else
    Left also_rows[FEATURES / 16];
    load_owned(team, also_rows, also_owned, own);
#endif
#if PASS == OF_QUERIES
    float logs[ROWS], means[ROWS];
    const Rows outs = ROWS_OF(out, s.queries);
    const int peer = team.lane / PEER_DISTANCE % PEERS;
    EACH_SLOT {
        const int row = min(OWN(r), s.queries - 1);
        logs[r] = logsumexp[before + row];
        means[r] = 0;
#pragma unroll 4
        for (int done = 0; done < s.features; done += 2 * PEERS) {
            const int feature = done + 2 * peer;
            means[r] += dot(floats_of(WORD(outs, row, feature)),
                            floats_of(WORD(also_owned, row, feature)));
        }
        EACH_PEER means[r] += swap(team, means[r], far);
        if (!peer && OWN(r) < s.queries) expected[before + row] = means[r];
    }
#define LOGSUMEXP logs[SUM_SLOT(e)]
#define EXPECTED means[SUM_SLOT(e)]
#elif PASS == OF_KEYS
    Sums also_sums[FEATURES / 16];
    EACH_DEPTH CLEAR(also_sums[d]);
#define LOGSUMEXP logsumexp[(uint)(before + REAL_QUERY)]
#define EXPECTED expected[(uint)(before + REAL_QUERY)]
#endif

    uint side = 0;
#pragma unroll 1
    for (int first = begin; first < end; first += WALKED) {
        __local uint4 *block = blocks + side, *also_block = block + BLOCK;
        EACH_COPY land_copy(pending[0] + r, TARGET(block, r));
        EACH_COPY land_copy(pending[1] + r, TARGET(also_block, r));
        await_copies(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        side = 2 * BLOCK - side;
        if (first + WALKED < end) {
            fetch(pending[0], blocks + side, walked, first + WALKED);
            fetch(pending[1], blocks + side + BLOCK, also_walked, first + WALKED);
            end_copies();
        }

        Sums scores[WALKED / 16];
#define SCORE scores[j].e[e]
        dots(team, scores, rows, block);
        EACH_PART EACH_SUM SCORE *= scale;
        if (s.wide_mask) EACH_PART EACH_SUM SCORE += ((__global const float *)mask)[MASK_AT];
        else if (mask) EACH_PART EACH_SUM SCORE += T_LOAD(mask, MASK_AT);
        // Only blocks on the far edge or the diagonal have any scores to hide.
        const bool crosses = first < top + OWNED && top < first + WALKED;
        if (first + WALKED > walked.count || (s.causal && crosses))
            EACH_PART EACH_SUM
                if ((OTHER >= walked.count) | (s.causal & (KEY > QUERY))) SCORE = -INFINITY;

#if PASS == FORWARD
        float highest[ROWS];
        EACH_SLOT highest[r] = most[r];
        EACH_PART EACH_SUM highest[SUM_SLOT(e)] = fmax(highest[SUM_SLOT(e)], SCORE);
        EACH_SLOT {
            EACH_PEER highest[r] = fmax(highest[r], swap(team, highest[r], far));
            shift[r] = highest[r] == -INFINITY ? 0 : highest[r];
            factors[r] = EXP(most[r] - shift[r]);
            most[r] = highest[r];
            total[r] *= factors[r];
        }
        EACH_DEPTH EACH_SUM sums[d].e[e] *= factors[SUM_SLOT(e)];
        EACH_PART EACH_SUM total[SUM_SLOT(e)] += SCORE = EXP(SCORE - shift[SUM_SLOT(e)]);
        if (kept) EACH_PART EACH_SUM SCORE *= DROPOUT;
        mix_in(team, sums, scores, also_block);
#else
        Sums slopes[WALKED / 16];
#define SLOPE slopes[j].e[e]
        EACH_PART EACH_SUM SCORE = EXP(SCORE - LOGSUMEXP);
        dots(team, slopes, also_rows, also_block);
        if (kept) {
            EACH_PART EACH_SUM {
                const float factor = DROPOUT;
                SLOPE = SCORE * (SLOPE * factor - EXPECTED);
                SCORE *= factor;
            }
        } else {
            EACH_PART EACH_SUM SLOPE = SCORE * (SLOPE - EXPECTED);
        }
        mix_in(team, sums, slopes, block);
#if PASS == OF_KEYS
        mix_in(team, also_sums, scores, also_block);
#endif
#endif
    }
    await_copies(0);

#if PASS == FORWARD
    EACH_SLOT {
        EACH_PEER total[r] += swap(team, total[r], far);
        if (total[r] == 0) total[r] = 1;
        factors[r] = native_recip(total[r]);
        if (team.lane / PEER_DISTANCE % PEERS == 0 && OWN(r) < s.queries)
            logsumexp[before + OWN(r)] = shift[r] + log(total[r]);
    }
#else
    EACH_SLOT factors[r] = scale;
#endif
    store_owned(team, sums, factors, ROWS_OF(result, count), own);
#if PASS == OF_KEYS
    EACH_SLOT factors[r] = 1;
    store_owned(team, also_sums, factors, ROWS_OF(of_value, count), own);
#endif
}
