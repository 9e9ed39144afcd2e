// One axis of grid sampling: from a coordinate in [-1, 1] to a pixel and its weight.

// A fused multiply-add could round a coordinate to the other side of a pixel's edge.
#pragma OPENCL FP_CONTRACT OFF

enum { LINEAR, NEAREST, CUBIC };
enum { ZEROS, BORDER, REFLECTION };

// `slope` is the derivative by the grid's coordinate.
typedef struct { C value, slope; } Dual;

static inline Dual bounded(Dual at, int size, int padding, int corners) {
    if (padding == ZEROS) return at;
    if (padding == REFLECTION) {
        const C low = corners ? 0 : (C)-0.5f, span = size - corners;
        const C away = fabs(at.value - low), extra = fmod(away, span);
        const bool back = fmod(floor(away / span), (C)2) != 0;
        if ((at.value < low) != back) at.slope = -at.slope;
        at.value = span > 0 ? (back ? span - extra : extra) + low : 0;
    }
    if (at.value > 0 && at.value < size - 1) return at;
    at.value = at.value > 0 ? size - 1 : 0;
    at.slope = 0;
    return at;
}

// The weight of the `tap`-th pixel around the coordinate. `*pixel` is -1 outside the image.
static inline Dual tap_along(C coordinate, int tap, int size, int mode, int padding, int corners,
                             int* pixel) {
    const C scale = (C)(size - corners) / 2;
    Dual at = {(coordinate + 1) * scale - (corners ? 0 : (C)0.5f), scale}, weight = {1, 0};
    if (mode != CUBIC) at = bounded(at, size, padding, corners);
    Dual place = {mode == NEAREST ? rint(at.value) : floor(at.value) + tap, 0};
    const C fraction = at.value - floor(at.value);
    if (mode == LINEAR) {
        weight.value = tap ? fraction : 1 - fraction;
        weight.slope = tap ? at.slope : -at.slope;
    } else if (mode == CUBIC) {
        const C a = -0.75f, x = fabs(tap - 1 - fraction);
        const bool near = tap == 1 || tap == 2;
        weight.value = near ? ((a + 2) * x - (a + 3)) * x * x + 1
                            : ((a * x - 5 * a) * x + 8 * a) * x - 4 * a;
        weight.slope = (near ? (3 * (a + 2) * x - 2 * (a + 3)) * x : (3 * a * x - 10 * a) * x + 8 * a)
                       * (tap < 2 ? at.slope : -at.slope);
        place.value -= 1;
        place = bounded(place, size, padding, corners);
    }
    *pixel = place.value >= 0 && place.value < size ? (int)place.value : -1;
    return weight;
}
