// The interface between the loops (product.cl, flash.cl) and a maker's matrix instructions.
//
// A team of LANES work-items holds 16 x 16 matrices, called fragments, spread over its registers:
// Left and Right of 16-bit floats, two to a word, and Sums of floats. A maker's file provides:
//
//   multiply_add(team, sums, left, right)   sums[i, j] += sum over k of left[i, k] * right[j, k]
//   load_left, load_right(team, slab, row, step)   the fragment with that corner
//   as_left(team, sums)     the sums rounded to 16 bits, with their columns as steps
//   pair_of(low, high)      two floats rounded into a word
//   power_of_two(v)         to the precision of a 16-bit float
//   swap(team, v, distance) the v of lane `team.lane ^ distance`
//   start_copy, end_copies, land_copy, await_copies   chunks from global to local memory
//
// It also says who holds what. A lane has parts of ROWS rows of Left and Sums, and shares them
// with PEERS lanes that lie PEER_DISTANCE apart. OWN_ROW(lane, slot) names those rows. Sum e is in
// the row SUM_SLOT(e) at SUM_COLUMN(lane, e). Word w of Left is in the row LEFT_SLOT(w), at
// LEFT_STEP(lane, w) and the step after it.

// The tests' model of the instructions has its own team and loops.
#ifndef MODELLED
typedef struct { uint lane; } Team;
#define JOIN(team) const Team team = {get_local_id(0) % LANES}
#define UNROLLED _Pragma("unroll") for
#endif

#define INLINE static inline __attribute__((always_inline))
#define SUMS (256 / LANES)
#define ROWS (16 * PEERS / LANES)
#define DECLARE_FRAGMENTS                          \
    typedef struct { uint w[LEFT_WORDS]; } Left;   \
    typedef struct { uint w[RIGHT_WORDS]; } Right; \
    typedef struct { float e[SUMS]; } Sums
#define CLEAR(sums) UNROLLED(int e = 0; e < SUMS; e++) (sums).e[e] = 0

// With less alignment NVIDIA's asynchronous copies are slow: a product takes 1.6 times as long.
#define DECLARE_CHUNKS(name, count) __local uint4 name[count] __attribute__((aligned(128)))

// A part of an operand in local memory: lines of `width` chunks, each of 8 elements. A line is a
// row if the operand is stored along k, and otherwise a step.
typedef struct {
    __local uint4 *chunks;
    int width;
    bool along_k;
} Slab;

// Chunks change places within their line, so that the same chunk of 8 lines lies in 8 different
// banks, and so do 4 chunks of 2 lines. Padding would do that too, but cost a stage of room.
INLINE uint twist(const uint line, const int width) {
    return ((line & 1) << 2 | (line >> 1 & 3)) & (width - 1);
}

INLINE uint chunk_at(const uint line, const uint chunk, const int width) {
    return line * width + (chunk ^ twist(line, width));
}
