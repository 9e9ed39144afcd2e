// Winograd's F(4x4, 3x3): a 3x3 convolution as 36 matrix products, with a quarter of the
// multiplications. Polynomials are evaluated at 0, +-P, +-Q and infinity; these P and Q lose
// several times less precision than the usual 1 and 2, and are exact in binary.
//
// The transforms mix a whole tile, so one infinity would turn its neighbours into NaN. A result
// that is not finite is therefore computed again from the definition.

#define P 0.625f
#define Q 1.5f
#define PP (P * P)
#define QQ (Q * Q)
#define AT_0 (1 / (PP * QQ))
#define AT_P (1 / (2 * PP * (PP - QQ)))
#define AT_Q (1 / (2 * QQ * (QQ - PP)))
#define UNROLLED _Pragma("unroll") for

typedef struct {
    int samples, inputs, outputs;  // inputs and outputs count channels
    int height, width, out_height, out_width, pad_y, pad_x;
    int tiles_y, tiles_x, pitch;  // pitch: all samples' tiles, rounded up to whole vectors
} Shape;

// Each transform works in place on the six values v[0], v[s] ... v[5 * s].
static inline void spread_image(float *v, const int s) {
    const float v0 = v[0], v1 = v[s], v2 = v[2 * s], v3 = v[3 * s], v4 = v[4 * s], v5 = v[5 * s];
    const float even_p = v4 - QQ * v2, odd_p = v3 - QQ * v1;
    const float even_q = v4 - PP * v2, odd_q = v3 - PP * v1;
    v[0] = PP * QQ * v0 - (PP + QQ) * v2 + v4;
    v[s] = even_p + P * odd_p;
    v[2 * s] = even_p - P * odd_p;
    v[3 * s] = even_q + Q * odd_q;
    v[4 * s] = even_q - Q * odd_q;
    v[5 * s] = PP * QQ * v1 - (PP + QQ) * v3 + v5;
}

static inline void spread_filter(float *v, const int s) {
    const float v0 = v[0], v1 = v[s], v2 = v[2 * s];
    v[0] = AT_0 * v0;
    v[s] = AT_P * (v0 + PP * v2 + P * v1);
    v[2 * s] = AT_P * (v0 + PP * v2 - P * v1);
    v[3 * s] = AT_Q * (v0 + QQ * v2 + Q * v1);
    v[4 * s] = AT_Q * (v0 + QQ * v2 - Q * v1);
    v[5 * s] = v2;
}

static inline void gather_output(float *v, const int s) {
    const float even_p = v[s] + v[2 * s], odd_p = v[s] - v[2 * s];
    const float even_q = v[3 * s] + v[4 * s], odd_q = v[3 * s] - v[4 * s];
    v[0] += even_p + even_q;
    v[s] = P * odd_p + Q * odd_q;
    v[2 * s] = PP * even_p + QQ * even_q;
    v[3 * s] = PP * P * odd_p + QQ * Q * odd_q + v[5 * s];
}

// The weight's gradient runs the last two backwards: these are their transposes.
static inline void spread_output(float *v, const int s) {
    const float even_p = v[0] + PP * v[2 * s], odd_p = P * v[s] + PP * P * v[3 * s];
    const float even_q = v[0] + QQ * v[2 * s], odd_q = Q * v[s] + QQ * Q * v[3 * s];
    v[5 * s] = v[3 * s];
    v[s] = even_p + odd_p;
    v[2 * s] = even_p - odd_p;
    v[3 * s] = even_q + odd_q;
    v[4 * s] = even_q - odd_q;
}

static inline void gather_filter(float *v, const int s) {
    const float even_p = AT_P * (v[s] + v[2 * s]), odd_p = AT_P * (v[s] - v[2 * s]);
    const float even_q = AT_Q * (v[3 * s] + v[4 * s]), odd_q = AT_Q * (v[3 * s] - v[4 * s]);
    v[0] = AT_0 * v[0] + even_p + even_q;
    v[s] = P * odd_p + Q * odd_q;
    v[2 * s] = PP * even_p + QQ * even_q + v[5 * s];
}

// Columns first, then rows; a transform takes `before` values and leaves `after`.
#define TRANSFORM(f, v, before, after)                  \
    UNROLLED(int i = 0; i < before; i++) f(v + i, 6);   \
    UNROLLED(int i = 0; i < after; i++) f(v + 6 * i, 1)

#define FIND_TILE(channels)                                              \
    const uint index = get_global_id(0), count = (channels) * s.pitch;   \
    if (index >= count) return;                                          \
    const uint channel = index / s.pitch, tile = index % s.pitch;        \
    const uint line = tile / s.tiles_x, sample = line / s.tiles_y;       \
    const int top = line % s.tiles_y * 4, left = tile % s.tiles_x * 4

static inline float pixel(__global const float *plane, const int y, const int x, const int height,
                          const int width) {
    return ((uint)y < (uint)height) & ((uint)x < (uint)width) ? plane[y * width + x] : 0.0f;
}

__kernel void image_tiles(IN_RESTRICT(float, image), OUT_RESTRICT(float, tiles), const Shape s) {
    SEEK(image); SEEK(tiles);
    FIND_TILE(s.inputs);
    const int height = sample < s.samples ? s.height : 0;
    image += (sample * s.inputs + channel) * height * s.width;
    float v[36];
    UNROLLED(int i = 0; i < 36; i++)
        v[i] = pixel(image, top - s.pad_y + i / 6, left - s.pad_x + i % 6, height, s.width);
    TRANSFORM(spread_image, v, 6, 6);
    UNROLLED(int i = 0; i < 36; i++) tiles[i * count + index] = v[i];
}

__kernel void gradient_tiles(IN_RESTRICT(float, grad), OUT_RESTRICT(float, tiles), const Shape s) {
    SEEK(grad); SEEK(tiles);
    FIND_TILE(s.outputs);
    const int height = sample < s.samples ? s.out_height : 0;
    grad += (sample * s.outputs + channel) * height * s.out_width;
    float v[36];
    UNROLLED(int i = 0; i < 16; i++)
        v[i / 4 * 6 + i % 4] = pixel(grad, top + i / 4, left + i % 4, height, s.out_width);
    TRANSFORM(spread_output, v, 4, 6);
    UNROLLED(int i = 0; i < 36; i++) tiles[i * count + index] = v[i];
}

// The input's gradient is a convolution with the filters turned by half a circle.
__kernel void filter_tiles(IN_RESTRICT(float, weight), OUT_RESTRICT(float, tiles), const int count,
                           const int turned) {
    SEEK(weight); SEEK(tiles);
    const int index = get_global_id(0);
    if (index >= count) return;
    float v[36];
    UNROLLED(int i = 0; i < 9; i++) v[i / 3 * 6 + i % 3] = weight[index * 9 + (turned ? 8 - i : i)];
    TRANSFORM(spread_filter, v, 3, 6);
    UNROLLED(int i = 0; i < 36; i++) tiles[i * count + index] = v[i];
}

__kernel void output_of_tiles(IN_RESTRICT(float, tiles), IN(float, image), IN(float, weight),
                              IN(float, bias), OUT_RESTRICT(float, output), const Shape s,
                              const int turned, const int vectors) {
    SEEK(tiles); SEEK(image); SEEK(weight); SEEK(bias); SEEK(output);
    FIND_TILE(s.outputs);
    if (sample >= s.samples) return;
    float v[36];
    UNROLLED(int i = 0; i < 36; i++) v[i] = tiles[i * count + index];
    TRANSFORM(gather_output, v, 6, 4);
    const float shift = bias ? bias[channel] : 0.0f;
    const int height = min(4, s.out_height - top), width = min(4, s.out_width - left);
    output += ((sample * s.outputs + channel) * s.out_height + top) * s.out_width + left;
    float total = 0;
    UNROLLED(int y = 0; y < 4; y++) {
        const float4 row = (float4)(v[6 * y], v[6 * y + 1], v[6 * y + 2], v[6 * y + 3]) + shift;
        total += row.x + row.y + row.z + row.w;
        if (y >= height) continue;
        __global float *to = output + y * s.out_width;
        if (vectors) {
            *(__global float4 *)to = row;
        } else {
            to[0] = row.x;
            if (width > 1) to[1] = row.y;
            if (width > 2) to[2] = row.z;
            if (width > 3) to[3] = row.w;
        }
    }
    if (isfinite(total)) return;
#pragma unroll 1
    for (int cell = 0; cell < height * width; cell++) {
        const int y = cell / width, x = cell % width;
        float sum = shift;
#pragma unroll 1
        for (int step = 0; step < s.inputs * 9 && !isnan(sum); step++) {
            const int input = step / 9, tap = step % 9;
            const int at = turned ? (input * s.outputs + channel) * 9 + 8 - tap
                                  : (channel * s.inputs + input) * 9 + tap;
            sum += weight[at] * pixel(image + (sample * s.inputs + input) * s.height * s.width,
                                      top + y - s.pad_y + tap / 3, left + x - s.pad_x + tap % 3,
                                      s.height, s.width);
        }
        output[y * s.out_width + x] = sum;
    }
}

__kernel void filter_of_tiles(IN_RESTRICT(float, tiles), IN(float, image), IN(float, grad),
                              OUT_RESTRICT(float, weight), const Shape s) {
    SEEK(tiles); SEEK(image); SEEK(grad); SEEK(weight);
    const int index = get_global_id(0), count = s.outputs * s.inputs;
    if (index >= count) return;
    float v[36], total = 0;
    UNROLLED(int i = 0; i < 36; i++) v[i] = tiles[i * count + index];
    TRANSFORM(gather_filter, v, 6, 3);
    UNROLLED(int i = 0; i < 9; i++) total += weight[index * 9 + i] = v[i / 3 * 6 + i % 3];
    if (isfinite(total)) return;
    float sums[9] = {0};
#pragma unroll 1
    for (int line = 0; line < s.samples * s.out_height; line++) {
        const int sample = line / s.out_height, y = line % s.out_height;
        const int input = sample * s.inputs + index % s.inputs;
        const int output = sample * s.outputs + index / s.inputs;
        __global const float *plane = image + input * s.height * s.width;
        const int start = (output * s.out_height + y) * s.out_width;
#pragma unroll 1
        for (int x = 0; x < s.out_width; x++) {
            UNROLLED(int i = 0; i < 9; i++) sums[i] +=
                grad[start + x] *
                pixel(plane, y - s.pad_y + i / 3, x - s.pad_x + i % 3, s.height, s.width);
        }
        bool settled = true;
        UNROLLED(int i = 0; i < 9; i++) settled &= isnan(sums[i]);
        if (settled) break;
    }
    UNROLLED(int i = 0; i < 9; i++) weight[index * 9 + i] = sums[i];
}
