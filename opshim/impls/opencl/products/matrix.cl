// Operands that are strided matrices: c = alpha * a @ b + beta * bias, for each of a batch.
// A batch has two dimensions, as attention's samples and heads do.
// contraction.cl lists what an operand file provides.

typedef struct {
    int inner_size;
    int a_outer, b_outer, c_outer, bias_outer, a_inner, b_inner, c_inner, bias_inner;
    int a_row, a_step, b_row, b_step, c_row, c_column, bias_row, bias_column;
} Geometry;

DECLARE_PROBLEM;

typedef uint BRow;
typedef int Step;

static inline void locate(Problem *p, const int batch) {
    const int outer = (uint)batch / (uint)p->g.inner_size, inner = batch - outer * p->g.inner_size;
    p->a_origin += outer * p->g.a_outer + inner * p->g.a_inner;
    p->b_origin += outer * p->g.b_outer + inner * p->g.b_inner;
    p->c += outer * p->g.c_outer + inner * p->g.c_inner;
    p->bias += outer * p->g.bias_outer + inner * p->g.bias_inner;
}

static inline Step step_at(const Problem *p, const int k) { return k; }

// Vectors are loaded only along a stride of 1, and saying so saves a multiplication.
static inline uint a_row(const Problem *p, const int i) {
    return p->a_origin + ((A_WIDTH > 1) & !A_ALONG_K ? i : i * p->g.a_row);
}

static inline int a_step(const Problem *p, const Step k) {
    return (A_WIDTH > 1) & A_ALONG_K ? k : k * p->g.a_step;
}

static inline BRow b_row(const Problem *p, const int j) {
    return p->b_origin + ((B_WIDTH > 1) & !B_ALONG_K ? j : j * p->g.b_row);
}

static inline uint b_offset(const Problem *p, const BRow row, const Step k) {
    return row + ((B_WIDTH > 1) & B_ALONG_K ? k : k * p->g.b_step);
}

static inline bool b_exists(const Problem *p, const BRow row, const Step k) { return true; }

static inline int c_row(const Problem *p, const int i) { return i * p->g.c_row; }

static inline int c_column(const Problem *p, const int j) { return j * p->g.c_column; }

static inline int bias_offset(const Problem *p, const int i, const int j) {
    return i * p->g.bias_row + j * p->g.bias_column;
}
