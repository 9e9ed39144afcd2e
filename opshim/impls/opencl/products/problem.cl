// What a contraction works on. An operand file declares it once it has its own Geometry.
#define DECLARE_PROBLEM \
    typedef struct { \
        __global const T *a, *b, *bias; \
        __global T *c; \
        uint a_origin, b_origin; \
        T_C alpha, beta; \
        Geometry g; \
    } Problem
