// AMD's v_wmma_f32_16x16x16 in waves of 32, as the AMD Matrix Instruction Calculator lays it out.

// The model needs only the operands' bits, and PoCL has no vectors of halves.
#undef as_half8
#undef as_half16
#define as_half8 as_short8
#define as_half16 as_short16

// Row i of A, or column i of B, which is posted after A. RDNA 3 needs it in both halves of a wave.
static float input_element(const Team team, const int first, const int i, const int k) {
    if (GENERATION == 12) return half_of(team, k / 4 % 2 * 16 + i, first + k / 8 * 4 + k % 4);
    const float lower = half_of(team, i, first + k);
    return as_uint(lower) == as_uint(half_of(team, i + 16, first + k)) ? lower : NAN;
}

static float8 wmma(const Team team, const short16 a, const short16 b, const float8 c) {
    post(team, (uint16)(as_uint8(a), as_uint8(b)));
    float d[8];
    vstore8(c, 0, d);
    UNROLLED(int v = 0; v < 8; v++) UNROLLED(int k = 0; k < 16; k++) {
        const int i = GENERATION == 12 ? team.lane / 16 * 8 + v : 2 * v + team.lane / 16;
        d[v] += input_element(team, 0, i, k) * input_element(team, 16, team.lane % 16, k);
    }
    return vload8(0, d);
}

static int bpermute(const Team team, const int address, const int value) {
    post(team, (uint16)(as_uint(value)));
    return as_int(word_of(team, address / 4, 0));
}

#define WMMA_12(a, b, c) wmma(team, (short16)(a, (short8)(0)), (short16)(b, (short8)(0)), c)
#if BFLOAT
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) wmma(team, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 WMMA_12
#else
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) wmma(team, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 WMMA_12
#endif
#define __builtin_amdgcn_ds_bpermute(address, value) bpermute(team, address, value)
