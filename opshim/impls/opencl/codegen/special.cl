// Special functions from their series, so that one text serves float and double.
// elementwise.py adds this file when an expression names a function that starts with `special_`.

#define IS_DOUBLE (sizeof(C) == 8)

// exp(-|x|) times the modified Bessel function of order 0 or 1.
static inline C special_scaled_i(int order, C x) {
    C size = fabs(x), term = order ? size / 2 : 1, sum = 0;
    if (size < (IS_DOUBLE ? 19 : 9)) {
        for (int k = 1; sum + term != sum; k++) {
            sum += term;
            term *= size * size / (4 * k * (k + order));
        }
        sum *= exp(-size);
    } else {
        term = 1;
        for (int k = 1; k <= (IS_DOUBLE ? 36 : 16); k++) {
            sum += term;
            term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
        }
        sum /= sqrt(2 * PI) * sqrt(size);
    }
    return order ? copysign(sum, x) : sum;
}

static inline C special_erfcx(C x) {
    C square = x * x;
    if (x < -27) return INFINITY;
    // The second factor gives back what rounding the square took from the exponential.
    if (x < 9) return exp(square) * (1 + fma(x, x, -square)) * erfc(x);
    C term = 1, sum = 0;
    for (int k = 1; k <= 16; k++) {
        sum += term;
        term *= (0.5f - k) / square;
    }
    return sum * LIT(0.5641895835477563) / x;
}

static inline C special_log_ndtr(C x) {
    C t = x * LIT(0.7071067811865476);
    return x < -1 ? log(special_erfcx(-t) / 2) - t * t : log1p(-erfc(t) / 2);
}

// In the tails 2p - 1 would lose p's digits, so there Newton's method inverts the logarithm.
static inline C special_ndtri(C p) {
    C tail = minimum(p, 1 - p);
    if (!(tail > 0 && tail < LIT(0.1)))
        return p < 0 ? NAN : LIT(1.4142135623730951) * erfinv(2 * p - 1);
    C x = -sqrt(-2 * log(tail));
    for (int i = 0; i < 6; i++) {
        C run = LIT(1.2533141373155003) * special_erfcx(-x * LIT(0.7071067811865476));
        x -= (special_log_ndtr(x) - log(tail)) * run;
    }
    return p < 0.5f ? x : -x;
}

// Hurwitz's zeta: the first terms as they are, and the rest by Euler and Maclaurin's formula.
static inline C special_zeta(C x, C q) {
    if (x <= 1) return x == 1 ? INFINITY : NAN;
    if (q <= 0 && q == floor(q)) return INFINITY;
    if (q <= 0 && x != floor(x)) return NAN;
    C sum = 0, a = q;
    for (int k = 1; k <= 12 || a < 12; a = q + k++) sum += pow(a, -x);
    C power = pow(a, -x), term = power * x / a;
    sum += power * a / (x - 1) + power / 2;
    if (power == 0 && sum != 0) return sum;
    // Each factorial of 2k over the Bernoulli number of 2k.
    const C divisors[] = {LIT(12.0), -LIT(720.0), LIT(30240.0), -LIT(1209600.0),
                          LIT(47900160.0), -LIT(1892437580.3183792), LIT(74724249600.0),
                          -LIT(2950130727918.164)};
    for (int k = 0; k < 8; k++) {
        sum += term / divisors[k];
        term *= (x + 2 * k + 1) / a * ((x + 2 * k + 2) / a);
    }
    return sum;
}

// The Chebyshev polynomial of the kind whose first is `slope * x + offset`.
static inline C special_chebyshev(C x, C degree, C slope, C offset) {
    if (!(degree > -1 && degree < 0x1p63f)) return 0;
    const long n = degree;
    C before = 1, now = slope * x + offset;
    if (fabs(x) == 1) return (n & 1 ? x : 1) * (1 + n * (now * x - 1));
    if (n > 64 && fabs(x) < 1) return cos(n * acos(x)) + (now - x) * sin(n * acos(x)) / sin(acos(x));
    for (long k = 1; k < n && !isnan(now); k++) {
        const C next = 2 * x * now - before;
        before = now;
        now = next;
    }
    return n ? now : 1;
}
