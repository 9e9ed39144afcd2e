// The CPU loop. One work-item makes a BM x BN tile of c from packed copies of the operands, with
// wide vectors. There are no barriers, which CPU runtimes compile slowly and run slower still.

#define JOINED(x, y) x##y
#define VECTOR(type, width) JOINED(type, width)
#define LINE VECTOR(T_C, 16)

__kernel __attribute__((reqd_work_group_size(1, 1, 1))) void contract(
    IN_RESTRICT(TA, a), IN_RESTRICT(TB, b), OUT(TC, c), IN(TD, bias), OUT_RESTRICT(T_C, partial),
    const T_C alpha, const T_C beta, const Geometry geometry, const Grid grid) {
    SEEK(a); SEEK(b); SEEK(c); SEEK(bias); SEEK(partial);
    const Share share = share_of(grid);
    if (!share.wanted) return;
    OPEN(p, share.batch);
    const int height = min(BM, grid.m - share.top), width = min(BN, grid.n - share.left);
    const int strips = ceil_div(height, 8), vectors = ceil_div(width, 16);

    BRow rows[BN];
    T_C left[BK][BM], right[BK][BN], sums[BM][BN];
    for (int j = 0; j < vectors * 16; j++) rows[j] = b_row(&p, share.left + min(j, width - 1));
    for (int i = 0; i < strips * 8; i++)
        for (int v = 0; v < vectors; v++) vstore16((LINE)((T_C)0), v, sums[i]);

    for (int first = share.begin; first < share.end; first += BK) {
        const int depth = min(BK, share.end - first);
        for (int k = 0; k < depth; k++) {
            const Step step = step_at(&p, first + k);
            for (int i = 0; i < strips * 8; i++)
                left[k][i] = a_value(&p, a_row(&p, share.top + min(i, height - 1)), step);
            for (int j = 0; j < vectors * 16; j++) right[k][j] = b_value(&p, rows[j], step);
        }
        for (int strip = 0; strip < strips; strip++) {
            for (int v = 0; v < vectors; v++) {
                LINE block[8];
#pragma unroll
                for (int i = 0; i < 8; i++) block[i] = (LINE)((T_C)0);
                for (int k = 0; k < depth; k++) {
                    const LINE line = vload16(v, right[k]);
#pragma unroll
                    for (int i = 0; i < 8; i++) block[i] += left[k][strip * 8 + i] * line;
                }
#pragma unroll
                for (int i = 0; i < 8; i++)
                    vstore16(vload16(v, sums[strip * 8 + i]) + block[i], v, sums[strip * 8 + i]);
            }
        }
    }

    int columns[BN];
    for (int j = 0; j < width; j++) columns[j] = c_column(&p, share.left + j);
    for (int i = 0; i < height; i++) {
        for (int j = 0; j < width; j++) {
            const int row = share.top + i, column = share.left + j;
            if (grid.splits == 1) put(&p, row, column, columns[j], sums[i][j]);
            else PIECE(share.split, share.batch)[row * grid.n + column] = sums[i][j];
        }
    }
}
