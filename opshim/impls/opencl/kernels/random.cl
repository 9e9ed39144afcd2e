// Philox 4x32-10 (Salmon et al., 2011). An element's numbers depend only on the key and its index,
// so a seed gives the same bits on every device.
typedef struct { uint key[2], stream[2]; } seed_t;

static inline uint4 philox(seed_t seed, uint index, uint attempt) {
    uint4 x = (uint4)(index, attempt, seed.stream[0], seed.stream[1]);
    uint k0 = seed.key[0], k1 = seed.key[1];
#pragma unroll
    for (int turn = 0; turn < 10; turn++) {
        ulong a = 0xD2511F53ul * x.x, b = 0xCD9E8D57ul * x.z;
        x = (uint4)((uint)(b >> 32) ^ x.y ^ k0, (uint)b, (uint)(a >> 32) ^ x.w ^ k1, (uint)a);
        k0 += 0x9E3779B9u;
        k1 += 0xBB67AE85u;
    }
    return x;
}

#define R REAL_C

// `unit` is in [0, 1) and `open_unit` in (0, 1). Both are exact, so neither rounds up to 1.
#if REAL_SIZE == 8
static inline R unit(uint2 bits) { return (upsample(bits.x, bits.y) >> 11) * 0x1p-53; }
static inline R open_unit(uint2 bits) { return (upsample(bits.x, bits.y) >> 11 | 1) * 0x1p-53; }
#else
static inline R unit(uint2 bits) { return (bits.x >> 8) * 0x1p-24f; }
static inline R open_unit(uint2 bits) { return (bits.x >> 8 | 1) * 0x1p-24f; }
#endif

static inline R gaussian(uint4 bits) {
    return sqrt(-2 * log(open_unit(bits.xy))) * cospi(2 * unit(bits.zw));
}

// Marsaglia and Tsang's rejection method. A shape below 1 is raised by 1 and corrected after.
static inline R gamma(R shape, seed_t seed, uint i) {
    if (!(shape > 0) || isinf(shape)) return shape;
    R d = (shape < 1 ? shape + 1 : shape) - (R)1 / 3, c = rsqrt(9 * d);
    for (uint attempt = 1;; attempt += 2) {
        uint4 bits = philox(seed, i, attempt + 1);
        R x = gaussian(philox(seed, i, attempt)), v = (1 + c * x) * (1 + c * x) * (1 + c * x);
        if (v > 0 && log(open_unit(bits.xy)) < x * x / 2 + d * (1 - v + log(v)))
            return d * v * (shape < 1 ? pow(open_unit(bits.zw), 1 / shape) : 1);
    }
}

#ifdef DRAW
// DRAW may use `bits`, the reals `a`, `b` and `c`, the integers `low` and `range`, and `given[i]`.
__kernel void draw(OUT(T, out), IN(T, given), int count, seed_t seed, R a, R b, R c, long low,
                   ulong range) {
    SEEK(out); SEEK(given);
    int i = get_global_id(0);
    if (i >= count) return;
    uint4 bits = philox(seed, i, 0);
    T_C value = DRAW;
    T_STORE(out, i, value);
}
#else
// One draw serves four elements, which keeps dropout bound by memory.
__kernel void dropout(OUT(T, out), OUT(uchar, mask), IN(T, x), int count, int aligned, seed_t seed,
                      float keep, T_C scale) {
    SEEK(out); SEEK(mask); SEEK(x);
    int i = 4 * get_global_id(0);
    if (i >= count) return;
    float4 u = convert_float4(philox(seed, i, 0) >> 8) * 0x1p-24f;
    uchar4 kept = (uchar4)(u.x < keep, u.y < keep, u.z < keep, u.w < keep);
    if (aligned && i + 4 <= count) {
        T_C4 values = T_LOAD4(x, i) * (T_C4)(kept.x, kept.y, kept.z, kept.w) * scale;
        T_STORE4(out, i, values);
        *(__global uchar4*)(mask + i) = kept;
        return;
    }
    for (int end = min(i + 4, count); i < end; i++, kept = kept.yzwx) {
        T_STORE(out, i, T_LOAD(x, i) * kept.x * scale);
        mask[i] = kept.x;
    }
}
#endif
