// What a contraction works on. An operand file declares it once it has its own Geometry.
#define DECLARE_PROBLEM \
    typedef struct { \
        __global const TA *a; \
        __global const TB *b; \
        __global const TD *bias; \
        __global TC *c; \
        uint a_origin, b_origin; \
        T_C alpha, beta; \
        Geometry g; \
    } Problem

// A product of 16-bit floats may have float32 operands and results, as under autocast. They are
// rounded to T on the way, so that no cast needs a launch.
#if NARROW == 1
static inline float rounded(const float v) { return bfloat_to_float(float_to_bfloat(v)); }
#elif NARROW == 2
static inline float rounded(const float v) {
    ushort bits;
    vstore_half_rte(v, 0, (half *)&bits);
    return vload_half(0, (const half *)&bits);
}
#endif
#if NARROW
static inline float4 rounded4(const float4 v) {
    return (float4)(rounded(v.x), rounded(v.y), rounded(v.z), rounded(v.w));
}
#define AS_T(type, v) (sizeof(type) > 2 ? rounded(v) : (v))
#define AS_T4(type, v) (sizeof(type) > 2 ? rounded4(v) : (v))
#else
#define AS_T(type, v) (v)
#define AS_T4(type, v) (v)
#endif
#define READ(type, p, i) AS_T(type, type##_LOAD(p, i))
#define READ4(type, p, i) AS_T4(type, type##_LOAD4(p, i))
