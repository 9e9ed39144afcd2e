// The softmax between attention's matrix products. LANES work-items share a row of scores.
//
// A causal row is read up to the diagonal. Past it, zeros are written as far as a tile of the
// next product can reach.

typedef struct {
    int rows, queries, keys, pitch, causal;
    int heads, mask_sample, mask_head, mask_query, mask_key;
} Rows;

#define FIND_ROW                                                                      \
    const int item = get_local_id(0), lane = item % LANES;                            \
    const int row = get_global_id(0) / LANES, query = row % s.queries;                \
    const int keys = row < s.rows ? s.keys : 0;                                       \
    const int seen = s.causal ? min(keys, query + 1) : keys;                          \
    const int written = s.causal ? min(keys, (query / REACH + 1) * REACH) : keys;     \
    const int matrix = row / s.queries;                                               \
    const int start = row * s.pitch, mask_start = matrix / s.heads * s.mask_sample +  \
                                                  matrix % s.heads * s.mask_head +    \
                                                  query * s.mask_query;               \
    __local T shared[ITEMS]

// Four scores from key j on; -infinity for keys that the query does not see.
static inline T_C4 scores_at(__global const T *scores, __global const T *mask, const int mask_start,
                             const int stride, const int j, const int seen) {
    if (j >= seen) return (T_C4)(-INFINITY);
    T_C4 v = T_LOAD4(scores, j);
    if (mask) {
        mask += mask_start;
        v += (T_C4)(mask[j * stride], mask[min(j + 1, seen - 1) * stride],
                    mask[min(j + 2, seen - 1) * stride], mask[min(j + 3, seen - 1) * stride]);
    }
    return (T_C4)(v.x, j + 1 < seen ? v.y : -INFINITY, j + 2 < seen ? v.z : -INFINITY,
                  j + 3 < seen ? v.w : -INFINITY);
}

#define SCORES(j) scores_at(scores + start, mask, mask_start, s.mask_key, j, seen)
// What dropout multiplies four weights by, from key j on.
#define KEPT(j) (j < seen && kept[row * s.keys + j] ? boost : 0)
#define DROPOUT(j) (kept ? (T_C4)(KEPT(j), KEPT(j + 1), KEPT(j + 2), KEPT(j + 3)) : (T_C4)(1))
#define ADD(x, y) ((x) + (y))
#define ACROSS_LANES(value, combine)                                    \
    if (LANES > 1) {                                                    \
        barrier(CLK_LOCAL_MEM_FENCE);                                   \
        shared[item] = value;                                           \
        barrier(CLK_LOCAL_MEM_FENCE);                                   \
        value = shared[item - lane];                                    \
        for (int other = 1; other < LANES; other++)                     \
            value = combine(value, shared[item - lane + other]);        \
    }

// Turns scores into weights. As on the CPU, a query that sees no key gets weights of zero.
__kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void weigh(
    OUT(T, scores), IN(T, mask), OUT(T, logsumexp), IN(uchar, kept), const T boost, const Rows s) {
    SEEK(scores); SEEK(mask); SEEK(logsumexp); SEEK(kept);
    FIND_ROW;
    T most = -INFINITY, total = 0;
    for (int j = 4 * lane; j < seen; j += 4 * LANES) {
        const T_C4 v = SCORES(j);
        most = fmax(most, fmax(fmax(v.x, v.y), fmax(v.z, v.w)));
    }
    ACROSS_LANES(most, fmax)
    if (most == -INFINITY) most = 0;
    for (int j = 4 * lane; j < seen; j += 4 * LANES) {
        const T_C4 v = exp(SCORES(j) - most);
        total += v.x + v.y + v.z + v.w;
    }
    ACROSS_LANES(total, ADD)
    if (total == 0) total = 1;
    const T share = 1 / total;
    for (int j = 4 * lane; j < written; j += 4 * LANES)
        T_STORE4(scores, start + j, exp(SCORES(j) - most) * share * DROPOUT(j));
    if (row < s.rows && lane == 0) logsumexp[row] = most + log(total);
}

// Turns scores into weights again, and the weights' gradient into that of the scores.
__kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void weigh_backward(
    OUT(T, scores), OUT(T, grads), IN(T, mask), IN(T, logsumexp), IN(T, expected),
    IN(uchar, kept), const T boost, const Rows s) {
    SEEK(scores); SEEK(grads); SEEK(mask); SEEK(logsumexp); SEEK(expected); SEEK(kept);
    FIND_ROW;
    for (int j = 4 * lane; j < written; j += 4 * LANES) {
        T_C4 weight = 0, grad = 0;
        if (j < seen) {
            weight = exp(SCORES(j) - logsumexp[row]);
            const T_C4 factor = DROPOUT(j);
            grad = weight * (T_LOAD4(grads, start + j) * factor - expected[row]);
            weight *= factor;
            grad = (T_C4)(grad.x, j + 1 < seen ? grad.y : 0, j + 2 < seen ? grad.z : 0,
                          j + 3 < seen ? grad.w : 0);
        }
        T_STORE4(scores, start + j, weight);
        T_STORE4(grads, start + j, grad);
    }
}
