// A work-group joins its work-items' totals into the partial result of its chunk.
int item = get_local_id(0);
totals[item] = total;
for (int step = GROUP / 2; step; step /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < step) {
        C a = totals[item], b = totals[item + step];
        totals[item] = $join;
    }
}
if (!item) partial[chunk] = totals[0];
