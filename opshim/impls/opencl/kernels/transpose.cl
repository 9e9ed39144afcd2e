// Copies a batch of matrices whose rows are adjacent in the source and whose columns are adjacent
// in the target. A tile passes through local memory, so that both sides are accessed in runs.
__kernel void transpose(OUT(T, target), IN(T, source), int rows, int columns, int row_step,
                        int column_step, int rank, dims_t sizes, dims_t to, dims_t from) {
    SEEK(target); SEEK(source);
    __local T tile[TILE][TILE + 1];  // the extra column avoids bank conflicts
    int across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE;
    int group = GROUP_NUMBER(GROUP), matrix = group / (across * down);
    int column = group % across * TILE, row = group / across % down * TILE;
    target += offset_of(matrix, rank, sizes, to);
    source += offset_of(matrix, rank, sizes, from);
    int near = get_local_id(0) % TILE, first = get_local_id(0) / TILE;
    for (int far = first; far < TILE; far += GROUP / TILE)
        if (row + near < rows && column + far < columns)
            tile[far][near] = source[(column + far) * column_step + row + near];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int far = first; far < TILE; far += GROUP / TILE)
        if (row + far < rows && column + near < columns)
            target[(row + far) * row_step + column + near] = tile[near][far];
}
