// NVIDIA's fragments. Left is the A of mma.m16n8k16, and Right and Sums are two of its B and D.

#define TEAM_KERNEL __kernel
#define PEERS 4
#define PEER_DISTANCE 1
#define LEFT_WORDS 4
#define RIGHT_WORDS 4
#define OWN_ROW(lane, slot) ((lane) / 4 + 8 * (slot))
#define SUM_SLOT(e) ((e) / 2 % 2)
#define SUM_COLUMN(lane, e) ((lane) % 4 * 2 + (e) / 4 * 8 + (e) % 2)
#define LEFT_SLOT(w) ((w) % 2)
#define LEFT_STEP(lane, w) ((lane) % 4 * 2 + (w) / 2 * 8)
DECLARE_FRAGMENTS;

// Each 8 lanes name the lines of one 8 x 8 quarter, which lies `down` the rows and `on` the steps.
INLINE void load_quarters(const Team team, uint *words, const Slab slab, const uint row,
                          const uint step, const uint down, const uint on) {
    const uint line = team.lane % 8 + 8 * (slab.along_k ? down : on);
    const uint chunk = slab.along_k ? step / 8 + on : row / 8 + down;
    __local uint4 *corner = slab.chunks + (slab.along_k ? row : step) * slab.width;
    ldmatrix_x4(team, words, corner + chunk_at(line, chunk, slab.width), !slab.along_k);
}

INLINE Left load_left(const Team team, const Slab slab, const uint row, const uint step) {
    Left left;
    load_quarters(team, left.w, slab, row, step, team.lane / 8 % 2, team.lane / 16);
    return left;
}

INLINE Right load_right(const Team team, const Slab slab, const uint row, const uint step) {
    Right right;
    load_quarters(team, right.w, slab, row, step, team.lane / 16, team.lane / 8 % 2);
    return right;
}

INLINE void multiply_add(const Team team, Sums *sums, const Left left, const Right right) {
    UNROLLED(int i = 0; i < 2; i++) mma_m16n8k16(team, sums->e + 4 * i, left.w, right.w + 2 * i);
}

INLINE Left as_left(const Team team, const Sums sums) {
    Left left;
    UNROLLED(int w = 0; w < 4; w++) left.w[w] = pair_of(sums.e[2 * w], sums.e[2 * w + 1]);
    return left;
}
