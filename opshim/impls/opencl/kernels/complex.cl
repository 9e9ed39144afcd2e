// Functions for pointwise expressions on complex numbers, which are vectors of two C.

#if ACC_SIZE == 8
typedef double2 Z;
#else
typedef float2 Z;
#endif
#define REAL(x) ((Z)((C)(x), (C)0))
#define ONE REAL(1)

static inline Z conjugate(Z a) { return (Z)(a.x, -a.y); }
static inline Z times(Z a, Z b) { return (Z)(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
static inline Z times_i(Z a) { return (Z)(-a.y, a.x); }
static inline C modulus(Z a) { return hypot(a.x, a.y); }
static inline bool same(Z a, Z b) { return a.x == b.x && a.y == b.y; }

// A factor of 1 must leave an infinity alone, which 0 times it would make NaN.
static inline Z scaled(Z factor, Z a) { return factor.y == 0 ? factor.x * a : times(factor, a); }

// Smith's method, which does not overflow where the divisor's square would.
static inline Z over(Z a, Z b) {
    if (b.x == 0 && b.y == 0) return a / fabs(b);
    if (fabs(b.x) < fabs(b.y)) {
        a = times_i(a);
        b = times_i(b);
    }
    const C ratio = b.y / b.x;
    return (Z)(a.x + a.y * ratio, a.y - a.x * ratio) / (b.x + b.y * ratio);
}

// `turn` times `size`, where a part that is 0 stays so even if the size is infinite.
static inline Z stretched(Z turn, Z size) {
    return (Z)(turn.x == 0 ? turn.x : turn.x * size.x, turn.y == 0 ? turn.y : turn.y * size.y);
}

static inline Z z_exp(Z a) { return stretched((Z)(cos(a.y), sin(a.y)), (Z)(exp(a.x))); }
static inline Z z_cos(Z a) {
    return stretched((Z)(cos(a.x), -sin(a.x)), (Z)(cosh(a.y), sinh(a.y)));
}
static inline Z z_sin(Z a) {
    return stretched((Z)(sin(a.x), cos(a.x)), (Z)(cosh(a.y), sinh(a.y)));
}
static inline Z z_log(Z a) { return (Z)(log(modulus(a)), atan2(a.y, a.x)); }

static inline Z z_sqrt(Z a) {
    if (isinf(a.y)) return (Z)((C)INFINITY, a.y);
    const C large = sqrt(fabs(a.x) / 2 + modulus(a / 2));
    const C small = large == 0 ? 0 : fabs(a.y) / (2 * large);
    return a.x >= 0 ? (Z)(large, copysign(small, a.y)) : (Z)(small, copysign(large, a.y));
}

static inline Z z_pow(Z a, Z b) {
    return a.x == 0 && a.y == 0 && b.x > 0 ? REAL(0) : z_exp(scaled(b, z_log(a)));
}
