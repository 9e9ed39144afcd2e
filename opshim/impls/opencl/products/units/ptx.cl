// NVIDIA's instructions, from compute capability 8.0 on. nvidia.cl arranges their operands.

#if BFLOAT
#define PTX_TYPE "bf16"
#else
#define PTX_TYPE "f16"
#endif
#define SHARED(pointer) "r"((uint)(size_t)(pointer))

INLINE void mma_m16n8k16(const Team team, float *d, const uint *a, const uint *b) {
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#define LDMATRIX(form)                                                                        \
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : SHARED(line) : "memory")

INLINE void ldmatrix_x4(const Team team, uint *d, __local uint4 *line, const bool transposed) {
    if (transposed) LDMATRIX(".trans");
    else LDMATRIX("");
}

INLINE float swap(const Team team, const float v, const int distance) {
    float other;
    __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;"
                     : "=f"(other) : "f"(v), "r"(distance));
    return other;
}

INLINE uint pair_of(const float low, const float high) {
    uint pair;
    __asm__("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// native_exp2 spends three more instructions on results that are too small to matter.
INLINE float power_of_two(const float v) {
    float power;
    __asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(v));
    return power;
}

// Copies pass through no register. A chunk that does not exist is not read, and arrives as zeros.
typedef char Pending;

INLINE void start_copy(Pending *pending, __local uint4 *to, __global const ushort *buffer,
                       const uint offset, const bool exists) {
    __asm__ volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; "
                     "cp.async.cg.shared.global [%0], [%1], 16, absent; }"
                     : : SHARED(to), "l"(buffer + offset), "r"((uint)exists) : "memory");
}

#define end_copies() __asm__ volatile("cp.async.commit_group;" : : : "memory")
#define land_copy(pending, to)
#define await_copies(later) __asm__ volatile("cp.async.wait_group %0;" : : "n"(later) : "memory")
