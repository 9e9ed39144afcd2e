// The parts of the interface that plain OpenCL C can provide, for makers with no instruction for
// them. Their files say where Right's h-th element lies, with RIGHT_ROW and RIGHT_STEP.

#define power_of_two native_exp2

INLINE uint pair_of(const float low, const float high) {
#if BFLOAT
    return float_to_bfloat(low) | (uint)float_to_bfloat(high) << 16;
#else
    uint pair;
    vstore_half2_rte((float2)(low, high), 0, (half *)&pair);
    return pair;
#endif
}

INLINE uint element_at(const Slab slab, const uint row, const uint step) {
    const uint line = slab.along_k ? row : step, place = slab.along_k ? step : row;
    return ((__local ushort *)(slab.chunks + chunk_at(line, place / 8, slab.width)))[place % 8];
}

// An even step and the next one.
INLINE uint word_at(const Slab slab, const uint row, const uint step) {
    if (!slab.along_k) return element_at(slab, row, step) | element_at(slab, row, step + 1) << 16;
    return ((__local uint *)(slab.chunks + chunk_at(row, step / 8, slab.width)))[step % 8 / 2];
}

// A corner's line is a multiple of 16, so moving there changes no twist.
INLINE Slab from_corner(Slab slab, uint *row, uint *step) {
    uint *line = slab.along_k ? row : step;
    slab.chunks += *line * slab.width;
    *line = 0;
    return slab;
}

INLINE Left load_left(const Team team, Slab slab, uint row, uint step) {
    slab = from_corner(slab, &row, &step);
    Left left;
    UNROLLED(int w = 0; w < LEFT_WORDS; w++) left.w[w] =
        word_at(slab, row + OWN_ROW(team.lane, LEFT_SLOT(w)), step + LEFT_STEP(team.lane, w));
    return left;
}

INLINE Right load_right(const Team team, Slab slab, uint row, uint step) {
#define PLACE(h) slab, row + RIGHT_ROW(team.lane, h), step + RIGHT_STEP(team.lane, h)
    slab = from_corner(slab, &row, &step);
    Right right;
    UNROLLED(int w = 0; w < RIGHT_WORDS; w++) {
        if (RIGHT_ROW(0, 0) == RIGHT_ROW(0, 1)) right.w[w] = word_at(PLACE(2 * w));
        else right.w[w] = element_at(PLACE(2 * w)) | element_at(PLACE(2 * w + 1)) << 16;
    }
    return right;
}

// A copy waits in registers until it is landed, so only one slab can be on its way.
typedef struct {
    uint4 chunk;
    bool exists;
} Pending;

// An absent chunk is read from the start of the buffer, since a branch would wait for the load.
INLINE void start_copy(Pending *pending, __local uint4 *to, __global const ushort *buffer,
                       const uint offset, const bool exists) {
    pending->chunk = *(__global const uint4 *)(buffer + (exists ? offset : 0));
    pending->exists = exists;
}

INLINE void land_copy(const Pending *pending, __local uint4 *to) {
    *to = pending->exists ? pending->chunk : (uint4)(0);
}

#define end_copies()
#define await_copies(later)
