// Factors the columns from `first` up to `end` of column-major matrices, a work-group to each.
// `info` keeps the number of the first column that failed, counted from 1 as in LAPACK.

#define AT(row, column) a[(column) * rows + (row)]
#define WAIT barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define EACH(i, from, to) for (int i = (from) + lane; i < (to); i += GROUP)

__kernel void lu(OUT(T, a), OUT(int, pivots), OUT(int, info), int rows, int columns, int first, int end) {
    SEEK(a); SEEK(pivots); SEEK(info);
    __local T sizes[GROUP];
    __local int places[GROUP];
    const int lane = get_local_id(0), matrix = GROUP_NUMBER(GROUP);
    a += matrix * rows * columns;
    for (int j = first; j < end; j++) {
        // The pivot is the first of the largest.
        T size = -1;
        int place = j;
        EACH(i, j, rows) if (fabs(AT(i, j)) > size) { size = fabs(AT(i, j)); place = i; }
        sizes[lane] = size;
        places[lane] = place;
        WAIT;
        for (int gap = GROUP / 2; gap; gap /= 2) {
            if (lane < gap) {
                const T rival = sizes[lane + gap];
                if (rival > sizes[lane] || (rival == sizes[lane] && places[lane + gap] < places[lane])) {
                    sizes[lane] = rival;
                    places[lane] = places[lane + gap];
                }
            }
            WAIT;
        }
        place = places[0];
        EACH(k, 0, columns) { const T held = AT(j, k); AT(j, k) = AT(place, k); AT(place, k) = held; }
        WAIT;
        const T pivot = AT(j, j);
        if (!lane) {
            pivots[matrix * min(rows, columns) + j] = place + 1;
            if (pivot == 0 && !info[matrix]) info[matrix] = j + 1;
        }
        EACH(i, j + 1, rows) if (pivot != 0) AT(i, j) /= pivot;
        WAIT;
        const int below = rows - j - 1;
        EACH(n, 0, below * (end - j - 1)) {
            const int i = j + 1 + n % below, k = j + 1 + n / below;
            AT(i, k) -= AT(i, j) * AT(j, k);
        }
        WAIT;
    }
}

// Only the block on the diagonal. It reads and writes the lower triangle.
__kernel void cholesky(OUT(T, a), OUT(int, info), int rows, int first, int end) {
    SEEK(a); SEEK(info);
    const int lane = get_local_id(0), matrix = GROUP_NUMBER(GROUP);
    a += matrix * rows * rows;
    for (int j = first; j < end; j++) {
        const T square = AT(j, j);
        const bool fine = square > 0 && !info[matrix];
        WAIT;
        if (!lane && !fine && !info[matrix]) info[matrix] = j + 1;
        EACH(i, j, end) if (fine) AT(i, j) = i == j ? sqrt(square) : AT(i, j) / sqrt(square);
        WAIT;
        const int below = end - j - 1;
        EACH(n, 0, below * below) {
            const int i = j + 1 + n % below, k = j + 1 + n / below;
            if (fine && i >= k) AT(i, k) -= AT(i, j) * AT(k, j);
        }
        WAIT;
    }
}
