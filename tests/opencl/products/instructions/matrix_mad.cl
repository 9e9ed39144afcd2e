// Intel's matrix_mad_k16 for 8 rows, from cl_intel_subgroup_matrix_multiply_accumulate. Component i
// of a and acc is row i. A lane has 16 / LANES steps of each row of a, and a column of b and acc.

#if LANES == 8
#define A_TYPE int8
#define A_WORDS(a) as_uint8(a)
#else
#define A_TYPE short8
#define A_WORDS(a) as_uint4(a), (uint4)(0)
#endif

static float8 matrix_mad(const Team team, const A_TYPE a, const int8 b, const float8 acc) {
    post(team, (uint16)(A_WORDS(a), as_uint8(b)));
    const int held = 16 / LANES;
    float result[8];
    vstore8(acc, 0, result);
    UNROLLED(int i = 0; i < 8; i++) UNROLLED(int k = 0; k < 16; k++)
        result[i] +=
            half_of(team, k / held, i * held + k % held) * half_of(team, team.lane, 16 + k);
    return vload8(0, result);
}

#if BFLOAT
#define intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, acc) matrix_mad(team, a, b, acc)
#else
#define intel_sub_group_f16_f16_matrix_mad_k16(a, b, acc) matrix_mad(team, a, b, acc)
#endif
// The model's sub-groups are its own.
#define intel_reqd_sub_group_size(lanes)
