// Greedy suppression of boxes that are sorted by score, one block of WORDS * 32 after another.
// A fused multiply-add would round an overlap at the threshold to the other side than the CPU.
#pragma OPENCL FP_CONTRACT OFF
#define BLOCK (WORDS * 32)

static inline bool overlap(T_C4 a, T_C4 b, T_C threshold) {
    const T_C width = fmax(fmin(a.z, b.z) - fmax(a.x, b.x), 0);
    const T_C height = fmax(fmin(a.w, b.w) - fmax(a.y, b.y), 0);
    const T_C shared = width * height;
    return shared / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared) > threshold;
}

// For each box, a bit for each box of its own block that it overlaps.
__kernel void compare(OUT(uint, bits), IN(T, boxes), int count, T_C threshold) {
    SEEK(bits); SEEK(boxes);
    const int at = get_global_id(0), box = at / WORDS, first = box / BLOCK * BLOCK + at % WORDS * 32;
    if (box >= count) return;
    uint word = 0;
    for (int i = 0; i < min(32, count - first); i++)
        word |= (uint)overlap(T_LOAD4(boxes, box * 4), T_LOAD4(boxes, (first + i) * 4), threshold) << i;
    bits[at] = word;
}

// Decides the block that starts at `first`. Each box depends on those before it.
__kernel void decide(OUT(uchar, kept), IN(uint, bits), int first, int count) {
    SEEK(kept); SEEK(bits);
    uint beaten[WORDS] = {0};
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
        for (int i = 0, box = first + word * 32; i < 32 && box < count; i++, box++) {
            const bool keep = kept[box] && !(beaten[word] >> i & 1);
            kept[box] = keep;
#pragma unroll
            for (int later = 0; later < WORDS; later++)
                beaten[later] |= bits[box * WORDS + later] & -(uint)keep;
        }
    }
}

// Drops the later boxes that overlap one which that block kept.
__kernel void suppress(OUT(uchar, kept), IN(T, boxes), int first, int count, T_C threshold) {
    SEEK(kept); SEEK(boxes);
    const int box = first + BLOCK + get_global_id(0);
    if (box >= count || !kept[box]) return;
    const T_C4 own = T_LOAD4(boxes, box * 4);
    bool beaten = false;
    for (int i = first; i < first + BLOCK; i++)
        beaten |= kept[i] & overlap(T_LOAD4(boxes, i * 4), own, threshold);
    kept[box] = !beaten;
}
