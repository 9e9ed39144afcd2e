// Intel's fragments, for sub-groups of 8 (Arc) and 16 (Xe2).
//
// A lane holds one column of matrix_mad's b and acc. So Left is b, Right is two of a, and Sums is
// acc transposed: a lane then has whole rows, and needs nothing from the others.

#define TEAM_KERNEL __kernel __attribute__((intel_reqd_sub_group_size(LANES)))
#define PEERS 1
#define PEER_DISTANCE 1
#define LEFT_WORDS (128 / LANES)
#define RIGHT_WORDS (128 / LANES)
#define OWN_ROW(lane, slot) ((lane) + LANES * (slot))
#define SUM_SLOT(e) ((e) / 16)
#define SUM_COLUMN(lane, e) ((e) % 16)
#define LEFT_SLOT(w) ((w) / 8)
#define LEFT_STEP(lane, w) ((w) % 8 * 2)

#if LANES == 8
#define RIGHT_ROW(lane, h) ((h) / 2)
#define RIGHT_STEP(lane, h) (2 * (lane) + (h) % 2)
#define EIGHT_ROWS(words, i) as_int8(vload8(i, words))
#else
#define RIGHT_ROW(lane, h) (h)
#define RIGHT_STEP(lane, h) (lane)
#define EIGHT_ROWS(words, i) as_short8(vload4(i, words))
#endif
#if BFLOAT
#define MATRIX_MAD intel_sub_group_bf16_bf16_matrix_mad_k16
#else
#define MATRIX_MAD intel_sub_group_f16_f16_matrix_mad_k16
#endif
DECLARE_FRAGMENTS;

INLINE uint pair_of(float low, float high);

INLINE void multiply_add(const Team team, Sums *sums, const Left left, const Right right) {
    UNROLLED(int i = 0; i < SUMS / 8; i++) {
        const int8 columns = as_int8(vload8(i / 2, left.w));
        vstore8(MATRIX_MAD(EIGHT_ROWS(right.w, i % 2), columns, vload8(i, sums->e)), i, sums->e);
    }
}

// No two lanes share a row.
#define swap(team, v, distance) (v)

INLINE Left as_left(const Team team, const Sums sums) {
    Left left;
    UNROLLED(int w = 0; w < LEFT_WORDS; w++) left.w[w] = pair_of(sums.e[2 * w], sums.e[2 * w + 1]);
    return left;
}
