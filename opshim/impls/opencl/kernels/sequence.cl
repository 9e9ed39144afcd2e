#pragma OPENCL FP_CONTRACT OFF

// arange and linspace. The second half of a linspace counts back, so that it ends on `end`.
__kernel void sequence(OUT(T, out), int count, int halfway, W_C start, W_C end, W_C step) {
    SEEK(out);
    int i = get_global_id(0);
    if (i < count) T_STORE(out, i, i < halfway ? start + step * i : end - step * (count - 1 - i));
}
