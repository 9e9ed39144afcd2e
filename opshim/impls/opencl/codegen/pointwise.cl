// Functions for pointwise expressions, on the arithmetic type C.

// A decimal literal in C's precision. A bare one would drag float arithmetic into double.
// One that a float holds exactly, such as 0.5f, needs no macro.
#if ACC_IS_FLOAT && ACC_SIZE == 8
#define LIT(decimal) decimal
#else
#define LIT(decimal) decimal##f
#endif

// Unlike fmax and fmin, these pass NaN on.
static inline C maximum(C a, C b) { return a > b || IS_NAN(a) ? a : b; }
static inline C minimum(C a, C b) { return a < b || IS_NAN(a) ? a : b; }
static inline C signum(C a) { return (a > 0) - (a < 0); }

#if ACC_IS_FLOAT

#define PI LIT(3.14159265358979323846)

// PoCL's stops one step short of 1, and slopes multiply what is missing by large numbers.
static inline C saturated_tanh(C a) {
    return fabs(a) > (sizeof(C) == 4 ? LIT(9.1) : LIT(19.1)) ? copysign((C)1, a) : tanh(a);
}
#undef tanh
#define tanh saturated_tanh

static inline C sigmoid(C a) { return 1 / (1 + exp(-a)); }

static inline C interpolate(C a, C b, C weight) {
    return fabs(weight) < 0.5f ? a + weight * (b - a) : b - (b - a) * (1 - weight);
}

static inline C floor_remainder(C a, C b) {
    C r = fmod(a, b);
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

// Python's rule: floor(a / b) is off by one when the quotient rounds up to a whole number.
static inline C floor_quotient(C a, C b) {
    if (b == 0) return a / b;
    C r = fmod(a, b), q = (a - r) / b;
    if (r != 0 && (r < 0) != (b < 0)) q -= 1;
    if (q == 0) return copysign((C)0, a / b);
    C whole = floor(q);
    return q - whole > 0.5f ? whole + 1 : whole;
}

static inline C gelu_tanh_inner(C a) {
    return LIT(0.7978845608028654) * (a + LIT(0.044715) * a * a * a);
}

static inline C gelu_tanh_slope(C a) {
    C t = tanh(gelu_tanh_inner(a));
    return 0.5f * (1 + t)
        + 0.5f * a * (1 - t * t) * LIT(0.7978845608028654) * (1 + LIT(0.134145) * a * a);
}

static inline C gelu_slope(C a) {
    return 0.5f * (1 + erf(a * LIT(0.7071067811865476)))
        + a * LIT(0.3989422804014327) * exp(-0.5f * a * a);
}

static inline C mish_slope(C a) {
    C t = tanh(log1p(exp(a)));
    return t + a * sigmoid(a) * (1 - t * t);
}

// A closed-form estimate, refined by Halley's method; in the tails on erfc, which keeps its digits.
static inline C erfinv(C y) {
    C size = fabs(y);
    if (!(size < 1)) return size == 1 ? copysign((C)INFINITY, y) : NAN;
    C l = log((1 - size) * (1 + size)), h = LIT(4.330746750799873) + 0.5f * l;
    C x = size < 0.5f ? LIT(0.886226925452758) * size : sqrt(sqrt(h * h - l / LIT(0.147)) - h);
    for (int i = 0; i < 3; i++) {
        C miss = size < 0.5f ? erf(x) - size : (1 - size) - erfc(x);
        x -= miss / (LIT(1.1283791670955126) * exp(-x * x) + x * miss);
    }
    return copysign(x, y);
}

// Both reflect a negative argument, step up to 10, and sum the asymptotic series there.
static inline C digamma(C x) {
    if (x == 0) return copysign((C)INFINITY, -x);
    C sum = 0;
    if (x < 0) {
        if (x == trunc(x)) return NAN;
        sum = -PI * cospi(x - trunc(x)) / sinpi(x - trunc(x));
        x = 1 - x;
    }
    for (; x < 10; x += 1) sum -= 1 / x;
    C z = 1 / (x * x);
    C series = 1 / LIT(240.0) - z * (1 / LIT(132.0) - z * (691 / LIT(32760.0) - z / 12));
    series = z * (1 / LIT(12.0) - z * (1 / LIT(120.0) - z * (1 / LIT(252.0) - z * series)));
    return sum + log(x) - 0.5f / x - series;
}

static inline C trigamma(C x) {
    C sum = 0, side = 1;
    if (x < 0.5f) {
        C s = sin(PI * x);
        sum = -PI * PI / (s * s);
        side = -1;
        x = 1 - x;
    }
    for (; x < 10; x += 1) sum += 1 / (x * x);
    C z = 1 / (x * x);
    C series = 1 / LIT(6.0) - z * (1 / LIT(30.0) - z * (1 / LIT(42.0)
        - z * (1 / LIT(30.0) - z * (5 / LIT(66.0)))));
    return side * (sum + (1 + 0.5f / x + z * series) / x);
}

#else

// The lowest integer divided by -1 traps on CPUs, as does a division by zero.
static inline C trunc_quotient(C a, C b) { return b == 0 ? 0 : b < 0 && b == -1 ? 0 - (ulong)a : a / b; }
static inline C trunc_remainder(C a, C b) { return b == 0 || (b < 0 && b == -1) ? 0 : a % b; }

static inline C floor_remainder(C a, C b) {
    C r = trunc_remainder(a, b);
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

static inline C floor_quotient(C a, C b) {
    return trunc_quotient(a, b) - (trunc_remainder(a, b) != 0 && (a < 0) != (b < 0));
}

static inline C integer_power(C a, C b) {
    if (b < 0) return a == 1 ? 1 : a < 0 && a == -1 ? (b & 1 ? -1 : 1) : 0;
    ulong result = 1, base = a;
    for (; b; b >>= 1, base *= base)
        if (b & 1) result *= base;
    return result;
}

static inline C common_divisor(C a, C b) {
    ulong x = abs(a), y = abs(b);
    while (y) {
        ulong r = x % y;
        x = y;
        y = r;
    }
    return x;
}

#endif
