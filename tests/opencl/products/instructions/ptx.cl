// Stands in for units/ptx.cl, with the PTX ISA's layouts of mma.m16n8k16 and ldmatrix.

static float a_element(const Team team, const int row, const int k) {
    return half_of(team, row % 8 * 4 + k % 8 / 2, k % 2 + row / 8 * 2 + k / 8 * 4);
}

static float b_element(const Team team, const int k, const int column) {
    return half_of(team, column * 4 + k % 8 / 2, 8 + k % 2 + k / 8 * 2);
}

static void mma_m16n8k16(const Team team, float *d, const uint *a, const uint *b) {
    post(team, (uint16)(a[0], a[1], a[2], a[3], b[0], b[1], (uint2)(0), (uint8)(0)));
    UNROLLED(int i = 0; i < 4; i++) UNROLLED(int k = 0; k < 16; k++)
        d[i] += a_element(team, team.lane / 4 + i / 2 * 8, k) *
                b_element(team, k, team.lane % 4 * 2 + i % 2);
}

static void ldmatrix_x4(const Team team, uint *d, __local uint4 *line, const bool transposed) {
    post(team, (uint16)(*line, (uint4)(0), (uint8)(0)));
    const int group = team.lane / 4, pair = team.lane % 4;
    UNROLLED(int i = 0; i < 4; i++) {
        const uint first = word_of(team, 8 * i + 2 * pair, group / 2) >> group % 2 * 16;
        const uint second = word_of(team, 8 * i + 2 * pair + 1, group / 2) >> group % 2 * 16;
        d[i] = transposed ? (first & 0xffff) | second << 16 : word_of(team, 8 * i + group, pair);
    }
}

static float swap(const Team team, const float v, const int distance) {
    post(team, (uint16)(as_uint(v)));
    return as_float(word_of(team, team.lane ^ distance, 0));
}

static uint pair_of(const float low, const float high) {
    ushort bits[2] = {float_to_bfloat(low), float_to_bfloat(high)};
    if (!BFLOAT) vstore_half2_rte((float2)(low, high), 0, (half *)bits);
    return bits[0] | (uint)bits[1] << 16;
}

#define power_of_two exp2

// A copy arrives at once, which is the worst case for a place that is still being read.
typedef char Pending;

static void start_copy(Pending *pending, __local uint4 *to, __global const ushort *buffer,
                       const uint offset, const bool exists) {
    *to = !exists ? (uint4)(0) : offset % 8 ? (uint4)(~0u) : as_uint4(vload8(0, buffer + offset));
}

#define end_copies()
#define land_copy(pending, to)
#define await_copies(later)
