// Attention whose weights never leave local memory, after Dao and others' FlashAttention.
//
// A work-group owns BLOCK rows of one head (queries going forward, keys going backward) and walks
// over the other side a block at a time. A work-item holds 4 owned rows as the lanes of its
// vectors, and 8 walked rows or features for each BLOCK of them.

#define BLOCK 64
#define ITEMS 128
// DEPTH, which is 32 or 16, is how many steps of a product are staged in local memory at once.
#define LOADS (DEPTH / 8)
// The padding spreads the transposing stores over the banks of local memory.
#define PITCH (BLOCK + 4)
#define SUMS (8 * FEATURE_BLOCKS)
#define UNROLLED _Pragma("unroll") for
#define EACH_ROW UNROLLED(int i = 0; i < 8; i++)
#define EXP(v) exp2((v) * M_LOG2E_F)
// A long launch is cut into pieces, which start at an offset.
#define GROUP_ID GROUP_NUMBER(ITEMS)

// Neighbouring work-items lie in Z order: any run of them reads few distinct local addresses.
#define ITEM ((int)get_local_id(0))
#define X ((ITEM & 1) | (ITEM >> 1 & 6) | (ITEM >> 2 & 8))
#define Y ((ITEM >> 1 & 1) | (ITEM >> 3 & 2) | (ITEM >> 4 & 4))
#define ROW(i) ((i) / 4 * 32 + Y * 4 + (i) % 4)
#define QUAD(tile, row, column) (*(__local float4 *)((tile) + (row) * PITCH + (column)))

typedef struct { int sample, head, row; } Strides;

typedef struct {
    int heads, queries, keys, features, causal, slopes_pitch, mask_key;
    Strides mask, query, key, value, out, of_key, of_value;
} Shape;

// One head's matrix.
typedef struct {
    __global const float *data;
    int stride, count, features;
} Rows;

#define START(strides) (matrix / s.heads * strides.sample + matrix % s.heads * strides.head)
#define ROWS(data, strides, count) {data + START(s.strides), s.strides.row, count, s.features}
#define DECLARE_LOCAL_MEMORY                                                         \
    __local float4 storage[(2 * DEPTH + BLOCK) * PITCH / 4];                         \
    __local float *slabs = (__local float *)storage, *weights = slabs + 2 * DEPTH * PITCH

static inline float4 quad_of(const Rows rows, const int row, const int feature) {
    if ((row >= rows.count) | (feature >= rows.features)) return 0.0f;
    return *(__global const float4 *)(rows.data + (uint)(row * rows.stride + feature));
}

static inline void accumulate(float4 *sums, __local float *left, __local float *right) {
    left += Y * 4;
    right += X * 4;
#pragma unroll 8
    for (int step = 0; step < DEPTH; step++) {
        const float4 owned = QUAD(right, step, 0);
        UNROLLED(int part = 0; part < 2; part++) {
            const float4 walked = QUAD(left, step, part * 32);
            sums[4 * part] += walked.x * owned;
            sums[4 * part + 1] += walked.y * owned;
            sums[4 * part + 2] += walked.z * owned;
            sums[4 * part + 3] += walked.w * owned;
        }
    }
}

// The dot product of each walked row from `first` on with each owned row from `own` on.
static inline void dots(float4 *sums, const Rows walked, const int first, const Rows owned,
                        const int own, __local float *slabs) {
    const int row = ITEM / 2, lane = ITEM % 2 * 4;
    EACH_ROW sums[i] = 0.0f;
#pragma unroll 1
    for (int feature = 0; feature < walked.features; feature += DEPTH) {
        float4 next[2 * LOADS];
        UNROLLED(int i = 0; i < LOADS; i++) {
            next[i] = quad_of(walked, first + row, feature + lane + 8 * i);
            next[i + LOADS] = quad_of(owned, own + row, feature + lane + 8 * i);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLLED(int i = 0; i < 2 * LOADS; i++) {
            __local float *to = slabs + (lane + 8 * i) * PITCH + row;
            to[0] = next[i].x;
            to[PITCH] = next[i].y;
            to[2 * PITCH] = next[i].z;
            to[3 * PITCH] = next[i].w;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        accumulate(sums, slabs, slabs + DEPTH * PITCH);
    }
}

// Adds to each owned row the walked rows from `first` on, each times its weight.
static inline void mix_in(float4 *sums, const Rows walked, const int first, __local float *weights,
                          __local float *slabs) {
    const int row = ITEM / 16, lane = ITEM % 16 * 4;
    UNROLLED(int block = 0; block < FEATURE_BLOCKS; block++) {
        UNROLLED(int top = 0; top < BLOCK; top += 2 * DEPTH) {
            float4 next[2 * LOADS];
            UNROLLED(int i = 0; i < 2 * LOADS; i++)
                next[i] = quad_of(walked, first + top + row + 8 * i, block * BLOCK + lane);
            barrier(CLK_LOCAL_MEM_FENCE);
            UNROLLED(int i = 0; i < 2 * LOADS; i++) QUAD(slabs, row + 8 * i, lane) = next[i];
            barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
            for (int step = 0; step < 2 * DEPTH; step += DEPTH)
                accumulate(sums + 8 * block, slabs + step * PITCH, weights + (top + step) * PITCH);
        }
    }
}

static inline void store_owned(__global float *to, const int stride, const int own, const int count,
                               const int features, const float4 *sums, const float4 factor) {
    UNROLLED(int i = 0; i < SUMS; i += 4) {
        const float4 a = sums[i] * factor, b = sums[i + 1] * factor;
        const float4 c = sums[i + 2] * factor, d = sums[i + 3] * factor;
        const float4 rows[4] = {(float4)(a.x, b.x, c.x, d.x), (float4)(a.y, b.y, c.y, d.y),
                                (float4)(a.z, b.z, c.z, d.z), (float4)(a.w, b.w, c.w, d.w)};
        UNROLLED(int lane = 0; lane < 4; lane++) {
            const int row = own + X * 4 + lane;
            if (row < count && ROW(i) < features)
                *(__global float4 *)(to + row * stride + ROW(i)) = rows[lane];
        }
    }
}

static inline float4 mask_at(__global const float *mask, const Shape s, int4 query, int4 key) {
    query = min(query, (int4)(s.queries - 1));
    key = min(key, (int4)(s.keys - 1));
    const int4 at = query * s.mask.row + key * s.mask_key;
    return (float4)(mask[at.x], mask[at.y], mask[at.z], mask[at.w]);
}

static inline float4 hide(const float4 scores, const Shape s, const int4 query, const int4 key) {
    const int4 last = min(s.causal ? query : key, (int4)(s.keys - 1));
    return select(scores, (float4)(-INFINITY), (key > last) | (query >= s.queries));
}

#define OWNED (own + X * 4 + (int4)(0, 1, 2, 3))
#define WALKED ((int4)(first + ROW(i)))
// Turns dot products into scores. Only blocks on an edge or the diagonal have any to hide.
#define SCORE(v, query, key, first_query, first_key)                                          \
    EACH_ROW v[i] *= scale;                                                                   \
    if (mask) EACH_ROW v[i] += mask_at(mask + START(s.mask), s, query, key);                  \
    if ((s.causal && first == own) || first_query + BLOCK > s.queries ||                      \
        first_key + BLOCK > s.keys)                                                           \
        EACH_ROW v[i] = hide(v[i], s, query, key)

// As on the CPU, a query that sees no key gets an output and a logsumexp of zero.
__kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void attend_forward(
    IN_RESTRICT(float, query), IN_RESTRICT(float, key), IN_RESTRICT(float, value),
    IN_RESTRICT(float, mask), OUT_RESTRICT(float, out), OUT_RESTRICT(float, logsumexp),
    const float scale, const Shape s) {
    SEEK(query); SEEK(key); SEEK(value); SEEK(mask); SEEK(out); SEEK(logsumexp);
    DECLARE_LOCAL_MEMORY;
    __local float4 across[8][16];
    // The last queries see the most keys, so they start first.
    const uint blocks = (s.queries + BLOCK - 1) / BLOCK, group = GROUP_ID;
    const int matrix = group / blocks, own = (blocks - 1 - group % blocks) * BLOCK;
    const Rows queries = ROWS(query, query, s.queries), keys = ROWS(key, key, s.keys);
    const Rows values = ROWS(value, value, s.keys);

    float4 sums[SUMS], most = -INFINITY, shift = 0.0f, total = 0.0f;
    UNROLLED(int i = 0; i < SUMS; i++) sums[i] = 0.0f;
    const int end = s.causal ? min(s.keys, own + BLOCK) : s.keys;
#pragma unroll 1
    for (int first = 0; first < end; first += BLOCK) {
        float4 scores[8], top = most;
        dots(scores, keys, first, queries, own, slabs);
        SCORE(scores, OWNED, WALKED, own, first);
        EACH_ROW top = fmax(top, scores[i]);
        across[Y][X] = top;
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_ROW top = fmax(top, across[i][X]);
        shift = select(top, (float4)(0.0f), top == -INFINITY);
        const float4 fade = EXP(most - shift);
        most = top;
        total *= fade;
        UNROLLED(int i = 0; i < SUMS; i++) sums[i] *= fade;
        EACH_ROW {
            const float4 weight = EXP(scores[i] - shift);
            total += weight;
            QUAD(weights, ROW(i), X * 4) = weight;
        }
        mix_in(sums, values, first, weights, slabs);
    }

    across[Y][X] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = 0.0f;
    EACH_ROW total += across[i][X];
    total = select(total, (float4)(1.0f), total == 0.0f);
    store_owned(out + START(s.out), s.out.row, own, s.queries, s.features, sums, 1.0f / total);
    const float4 logs = shift + log(total);
    const int row = own + X * 4 + Y;
    const float own_log = Y == 0 ? logs.x : Y == 1 ? logs.y : Y == 2 ? logs.z : logs.w;
    if (Y < 4 && row < s.queries) logsumexp[matrix * s.queries + row] = own_log;
}

// Makes the gradients of the keys and values. That of the scores goes to `slopes`, since summing
// the queries' gradient over work-groups would need atomics, and round differently in each run.
__kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void attend_backward(
    IN_RESTRICT(float, query), IN_RESTRICT(float, key), IN_RESTRICT(float, value),
    IN_RESTRICT(float, mask), IN_RESTRICT(float, grad), OUT_RESTRICT(float, of_key),
    OUT_RESTRICT(float, of_value), IN_RESTRICT(float, logsumexp), IN_RESTRICT(float, expected),
    OUT_RESTRICT(float, slopes), const float scale, const Shape s) {
    SEEK(query); SEEK(key); SEEK(value); SEEK(mask); SEEK(grad); SEEK(of_key); SEEK(of_value);
    SEEK(logsumexp); SEEK(expected); SEEK(slopes);
    DECLARE_LOCAL_MEMORY;
    const uint blocks = (s.keys + BLOCK - 1) / BLOCK, group = GROUP_ID;
    const int matrix = group / blocks, own = group % blocks * BLOCK;
    const Rows queries = ROWS(query, query, s.queries), grads = ROWS(grad, out, s.queries);
    const Rows keys = ROWS(key, key, s.keys), values = ROWS(value, value, s.keys);
#define OF_QUERY(data) data[matrix * s.queries + min(first + ROW(i), s.queries - 1)]
#define SLOPE_AT (uint)((matrix * s.queries + first + ROW(i)) * s.slopes_pitch + own + X * 4)
#define STORE_SLOPE(v)                                      \
    if (first + ROW(i) < s.queries && own + X * 4 < s.keys) \
    *(__global float4 *)(slopes + SLOPE_AT) = v

    // A tile of the next product can reach this far past the diagonal.
    for (int first = own / REACH * REACH; s.causal && first < own; first += BLOCK)
        EACH_ROW STORE_SLOPE(0.0f);

    float4 key_sums[SUMS], value_sums[SUMS];
    UNROLLED(int i = 0; i < SUMS; i++) key_sums[i] = value_sums[i] = 0.0f;
#pragma unroll 1
    for (int first = s.causal ? own : 0; first < s.queries; first += BLOCK) {
        float4 v[8];
        dots(v, queries, first, keys, own, slabs);
        SCORE(v, WALKED, OWNED, first, own);
        EACH_ROW QUAD(weights, ROW(i), X * 4) = EXP(v[i] - OF_QUERY(logsumexp));
        mix_in(value_sums, grads, first, weights, slabs);
        dots(v, grads, first, values, own, slabs);
        EACH_ROW {
            const float4 slope = QUAD(weights, ROW(i), X * 4) * (v[i] - OF_QUERY(expected));
            QUAD(weights, ROW(i), X * 4) = slope;
            STORE_SLOPE(slope);
        }
        mix_in(key_sums, queries, first, weights, slabs);
    }
    of_key += START(s.of_key);
    of_value += START(s.of_value);
    store_owned(of_key, s.of_key.row, own, s.keys, s.features, key_sums, scale);
    store_owned(of_value, s.of_value.row, own, s.keys, s.features, value_sums, 1.0f);
}
