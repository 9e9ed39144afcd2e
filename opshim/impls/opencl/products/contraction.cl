// What every kernel for c[i, j] = alpha * sum over k of a[i, k] * b[j, k] + beta * bias shares.
//
// A program is problem.cl, an operand file (matrix.cl, window.cl), this file, and a loop (tiled.cl,
// blocked.cl, thin.cl, units/product.cl). The operand file says where elements lie: locate, step_at,
// a_row, a_step, b_row, b_offset, b_exists, c_row, c_column and bias_offset. The loop only decides
// who adds what.
//
// A long sum may be cut into `splits` pieces of `span` steps. Each piece then goes to `partial`,
// and `finish` adds them in a fixed order, so results do not vary from run to run.

typedef struct {
    int m, n, k, batches, splits, span, triangle, c_width;
} Grid;

// Causal attention needs only half of its products. Tiles that cross the diagonal are still
// computed whole, so a triangular a must hold real zeros there.
#define C_LOWER 1
#define A_LOWER 2
#define A_UPPER 3

// Elements of a and b are named by unsigned offsets from the start of their buffers. Compilers then
// keep the inner loop's address arithmetic in 32 bits.
#define OPEN(p, batch)                                                                \
    Problem p = {a - a_at_, b - b_at_, bias, c, a_at_, b_at_, alpha, beta, geometry}; \
    locate(&p, batch)

#define PIECE(split, batch) (partial + ((long)(split) * grid.batches + (batch)) * grid.m * grid.n)

static inline int ceil_div(const int x, const int y) { return (x + y - 1) / y; }

// A work-group's share: the corner of its tile, and the steps that it sums.
typedef struct {
    int top, left, batch, split, begin, end;
    bool wanted;
} Share;

static inline Share share_of(const Grid grid) {
    // Tiles are taken in bands of 8 rows, so that those running together share cached operands.
    const uint tiles_m = ceil_div(grid.m, BM), tiles_n = ceil_div(grid.n, BN);
    const uint group = GROUP_NUMBER(get_local_size(0));
    const uint tile = group % (tiles_m * tiles_n), layer = group / (tiles_m * tiles_n);
    const uint band = tile / (8 * tiles_n) * 8, height = min(8u, tiles_m - band);
    const uint within = tile - band * tiles_n;
    Share share;
    share.top = (band + within % height) * BM;
    share.left = within / height * BN;
    share.split = layer % grid.splits;
    share.batch = layer / grid.splits;
    share.begin = share.split * grid.span;
    share.end = share.begin + min(grid.span, grid.k - share.begin);
    if (grid.triangle == A_LOWER) share.end = min(share.end, share.top + BM);
    if (grid.triangle == A_UPPER) share.begin = max(share.begin, share.top);
    share.wanted = grid.triangle != C_LOWER || share.left < share.top + BM;
    return share;
}

static inline T_C a_value(const Problem *p, const uint row, const Step k) {
    return READ(TA, p->a, row + a_step(p, k));
}

static inline T_C b_value(const Problem *p, const BRow row, const Step k) {
    return b_exists(p, row, k) ? READ(TB, p->b, b_offset(p, row, k)) : (T_C)0;
}

// As in BLAS, a beta of 0 means that the bias is not read, so its NaNs do not spread.
static inline void put(const Problem *p, const int i, const int j, const int column,
                       const T_C sum) {
    T_C value = p->alpha * sum;
    if (p->beta != 0) value += p->beta * READ(TD, p->bias, bias_offset(p, i, j));
    TC_STORE(p->c, c_row(p, i) + column, AS_T(TC, value));
}

__kernel void finish(
    IN_RESTRICT(TA, a), IN_RESTRICT(TB, b), OUT(TC, c), IN(TD, bias), OUT_RESTRICT(T_C, partial),
    const T_C alpha, const T_C beta, const Geometry geometry, const Grid grid) {
    SEEK(a); SEEK(b); SEEK(c); SEEK(bias); SEEK(partial);
    const uint area = grid.m * grid.n, index = get_global_id(0);
    const int batch = index / area, cell = index % area;
    if (batch >= grid.batches) return;
    OPEN(p, batch);
    const int i = cell / grid.n, j = cell % grid.n;
    T_C sum = 0;
#pragma unroll 16
    for (int split = 0; split < grid.splits; split++) sum += PIECE(split, batch)[cell];
    put(&p, i, j, c_column(&p, j), sum);
}
