// Where the bins of a region of interest lie. Fused multiply-adds would move their edges.
#pragma OPENCL FP_CONTRACT OFF

// Past this many samples across a bin, a box is taken for an error, since it would stall the device.
#define MAX_SAMPLES 65536

typedef struct { C start, bin; int samples; } Axis;
typedef struct { int low, high; C share; } Sample;  // `share` is the weight of the pixel `high`

static inline Axis axis_of(C from, C to, C scale, int bins, int ratio, int aligned) {
    const C shift = aligned ? 0.5f : 0, start = from * scale - shift;
    C length = (to * scale - shift) - start;
    if (!aligned && length < 1) length = 1;
    const Axis axis = {start, length / bins, ratio > 0 ? ratio : max(convert_int_sat(ceil(length / bins)), 0)};
    return axis;
}

// False if the sample lies outside the image.
static inline bool sample_of(Axis axis, int bin, int i, int size, Sample* sample) {
    const C at = axis.start + bin * axis.bin + (i + 0.5f) * axis.bin / axis.samples;
    if (at < -1 || at > size) return false;
    const C inside = at < 0 ? 0 : at > size - 1 ? size - 1 : at;
    sample->low = clamp(convert_int_sat(inside), 0, size - 1);
    sample->high = min(sample->low + 1, size - 1);
    sample->share = inside - sample->low;
    return true;
}

// The pixels, from .x up to .y, of which roi_pool takes the largest.
static inline int2 pixels_of(C from, C to, C scale, int bin, int bins, int size) {
    const long start = convert_int_sat(round(from * scale)), end = convert_int_sat(round(to * scale));
    const C width = (C)max(end - start + 1, 1L) / bins;
    return (int2)(clamp(start + (long)floor(bin * width), 0L, (long)size),
                  clamp(start + (long)ceil((bin + 1) * width), 0L, (long)size));
}
