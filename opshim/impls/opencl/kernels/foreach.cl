// A work-group joins the partial results of one tensor. JOIN combines `a` and `b`.
__kernel void finish_norms(OUT(T, norms), IN(T_C, partial), IN(int, ends)) {
    SEEK(norms); SEEK(partial); SEEK(ends);
    __local T_C totals[GROUP];
    int tensor = get_group_id(0), item = get_local_id(0);
    T_C a = 0, b;
    for (int i = ends[tensor] + item; i < ends[tensor + 1]; i += GROUP) {
        b = partial[i];
        a = JOIN;
    }
    for (int step = GROUP / 2; step; step /= 2) {
        if (item >= step && item < 2 * step) totals[item] = a;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < step) {
            b = totals[item + step];
            a = JOIN;
        }
    }
    if (!item) T_STORE(norms, tensor, LAST);
}
