// AMD's fragments, for RDNA 3 (GENERATION 11) and RDNA 4 (12) in waves of 32.
//
// A lane holds parts of one column of wmma's B and D. So Left is B, Right is A, and Sums is D
// transposed: sums then become a Left with little or no traffic between lanes.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define TEAM_KERNEL __kernel
#define PEERS 2
#define PEER_DISTANCE 16
#define OWN_ROW(lane, slot) ((lane) % 16)
#define SUM_SLOT(e) 0
#define LEFT_SLOT(w) 0
#define RIGHT_ROW(lane, h) ((lane) % 16)
#define RIGHT_WORDS LEFT_WORDS
#define LEFT_STEP(lane, w) RIGHT_STEP(lane, 2 * (w))

#if GENERATION == 11
// Both halves of a wave hold the whole of A and B.
#define LEFT_WORDS 8
#define RIGHT_STEP(lane, h) (h)
#define SUM_COLUMN(lane, e) (2 * (e) + (lane) / 16)
#if BFLOAT
#define WMMA __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32
#define OPERAND(words) as_short16(vload8(0, words))
#else
#define WMMA __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#define OPERAND(words) as_half16(vload8(0, words))
#endif
#else
// The instruction numbers the steps otherwise, but alike in A and B, so the sums are the same.
#define LEFT_WORDS 4
#define RIGHT_STEP(lane, h) ((lane) / 16 * 8 + (h))
#define SUM_COLUMN(lane, e) ((lane) / 16 * 8 + (e))
#if BFLOAT
#define WMMA __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12
#define OPERAND(words) as_short8(vload4(0, words))
#else
#define WMMA __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#define OPERAND(words) as_half8(vload4(0, words))
#endif
#endif
DECLARE_FRAGMENTS;

INLINE uint pair_of(float low, float high);

INLINE void multiply_add(const Team team, Sums *sums, const Left left, const Right right) {
    vstore8(WMMA(OPERAND(right.w), OPERAND(left.w), vload8(0, sums->e)), 0, sums->e);
}

INLINE float swap(const Team team, const float v, const int distance) {
    return as_float(__builtin_amdgcn_ds_bpermute(4 * (team.lane ^ distance), as_int(v)));
}

INLINE Left as_left(const Team team, const Sums sums) {
    Left left;
    UNROLLED(int w = 0; w < LEFT_WORDS; w++) {
#if GENERATION == 11
        const float own = sums.e[w], other = swap(team, own, 16);
        left.w[w] = pair_of(team.lane < 16 ? own : other, team.lane < 16 ? other : own);
#else
        left.w[w] = pair_of(sums.e[2 * w], sums.e[2 * w + 1]);
#endif
    }
    return left;
}
