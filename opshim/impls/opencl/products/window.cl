// Operands of a convolution, seen as a matrix product whose b is gathered from an image.
//
// Rows of a and c are channels. Of the other two axes one counts pixels (sample, z, y, x) and the
// other taps (channel, z, y, x); a pixel and a tap together name an element of the image. Summing
// over taps gives the output or the input's gradient, summing over pixels the weight's gradient.
// The batch is the convolution's groups.

typedef struct {
    int image_outer;  // the stride of the outermost digit in the image
    int other_outer;  // and in the other tensor that this axis indexes: a if summed, else c
    int extent[RANK];
    uint magic[RANK], shift[RANK];  // division by extent, as a multiplication
    int scale[RANK], start[RANK];   // a digit's share of the image coordinate
    int other_stride[RANK];
} Axis;

typedef struct {
    Axis kept, summed;
    int image_size[RANK], image_stride[RANK];
    int a_row, c_row, a_group, b_group, c_group, bias_group;
} Geometry;

DECLARE_PROBLEM;

typedef struct {
    int index, other;
    uint image;
    int coordinate[RANK];
} Place;

typedef Place BRow;
typedef Place Step;

static inline void locate(Problem *p, const int group) {
    p->a_origin += group * p->g.a_group;
    p->b_origin += group * p->g.b_group;
    p->c += group * p->g.c_group;
    p->bias += group * p->g.bias_group;
}

static inline Place place_at(const Problem *p, const Axis *axis, const int index) {
    Place place;
    place.index = index;
    place.image = place.other = 0;
    uint rest = index;
#pragma unroll
    for (int d = RANK - 1; d >= 0; d--) {
        const uint outer = (mul_hi(rest, axis->magic[d]) + rest) >> axis->shift[d];
        const int digit = rest - outer * axis->extent[d];
        place.coordinate[d] = digit * axis->scale[d] + axis->start[d];
        place.image += place.coordinate[d] * p->g.image_stride[d];
        place.other += digit * axis->other_stride[d];
        rest = outer;
    }
    place.image += rest * axis->image_outer;
    place.other += rest * axis->other_outer;
    return place;
}

static inline Step step_at(const Problem *p, const int k) { return place_at(p, &p->g.summed, k); }

static inline uint a_row(const Problem *p, const int i) { return p->a_origin + i * p->g.a_row; }

static inline int a_step(const Problem *p, const Step k) { return A_FLAT ? k.index : k.other; }

static inline BRow b_row(const Problem *p, const int j) {
    Place place = place_at(p, &p->g.kept, j);
    place.image += p->b_origin;
    return place;
}

static inline uint b_offset(const Problem *p, const BRow row, const Step k) {
    return row.image + k.image;
}

static inline bool b_exists(const Problem *p, const BRow row, const Step k) {
    bool inside = true;
    // For matrix units the last dimension is the channels, or pixels that have no padding.
#pragma unroll
    for (int d = 0; d < RANK - (B_WIDTH == 8); d++)
        inside &= (uint)(row.coordinate[d] + k.coordinate[d]) < (uint)p->g.image_size[d];
    return inside;
}

static inline int c_row(const Problem *p, const int i) { return i * p->g.c_row; }

static inline int c_column(const Problem *p, const int j) { return b_row(p, j).other; }

static inline int bias_offset(const Problem *p, const int i, const int j) { return i; }
