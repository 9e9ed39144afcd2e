// Copies two tensors into lines of whole 16-bit chunks, with zeros after each line's end.
// A work-item writes one chunk.

typedef struct {
    int chunks, rank, length, stride, wide, aligned;
    // For each digit of a work-item's number: its range, and its step in the source, in the
    // target, and along the line.
    dims_t sizes, source, target, along;
} Plan;

static inline void pack_chunk(__global const T *source, const int origin, __global T *target,
                              const Plan plan, const int index) {
    const int count = plan.length - offset_of(index, plan.rank, plan.sizes, plan.along);
    const int at = origin + offset_of(index, plan.rank, plan.sizes, plan.source);
    target += offset_of(index, plan.rank, plan.sizes, plan.target);
    if (count <= 0) return;
    T chunk[8];
    if (plan.wide) {
        __global const float *from = (__global const float *)source + at;
        float v[8];
        if (plan.aligned && count >= 8) {
            vstore4(((__global const float4 *)from)[0], 0, v);
            vstore4(((__global const float4 *)from)[1], 1, v);
        } else {
#pragma unroll
            for (int e = 0; e < 8; e++) v[e] = e < count ? from[e * plan.stride] : 0;
        }
#pragma unroll
        for (int e = 0; e < 8; e++) {
            if (BFLOAT) chunk[e] = float_to_bfloat(v[e]);
            else vstore_half_rte(v[e], e, (half *)chunk);
        }
    } else {
#pragma unroll
        for (int e = 0; e < 8; e++) chunk[e] = e < count ? source[at + e * plan.stride] : 0;
    }
    *(__global uint4 *)target = as_uint4(vload8(0, chunk));
}

// A source may be float32, so its offset is applied once its type is known.
__kernel void pack(IN_RESTRICT(T, a), OUT_RESTRICT(T, a_packed), const Plan a_plan,
                   IN_RESTRICT(T, b), OUT_RESTRICT(T, b_packed), const Plan b_plan) {
    SEEK(a_packed); SEEK(b_packed);
    const int index = get_global_id(0), later = index - a_plan.chunks;
    if (later < 0) pack_chunk(a, a_at_, a_packed, a_plan, index);
    else if (later < b_plan.chunks) pack_chunk(b, b_at_, b_packed, b_plan, later);
}
