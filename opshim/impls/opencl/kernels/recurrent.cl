// LSTM and GRU cells. A work-item has one unit of one row; a row holds its gates side by side.
// The workspaces are laid out as CUDA's are. An absent tensor is a null pointer.
// `later_h` and `later_c` are what the next step adds to the gradients of this one's states.
#define C T_C
#define OR_ZERO(p, i) ((p) ? T_LOAD(p, i) : 0)
#define PLACE(gates)                                        \
    const int i = get_global_id(0), unit = i % width;       \
    const int at = (i - unit) * (gates) + unit;             \
    if (i >= count) return
#define FROM_INPUT(k) (T_LOAD(input, at + k * width) + OR_ZERO(input_bias, unit + k * width))
#define FROM_HIDDEN(k) (T_LOAD(hidden, at + k * width) + OR_ZERO(hidden_bias, unit + k * width))

static inline C logistic(C a) { return 1 / (1 + exp(-a)); }

__kernel void lstm(OUT(T, hy), OUT(T, cy), OUT(T, kept), IN(T, input), IN(T, hidden), IN(T, cx),
                   IN(T, input_bias), IN(T, hidden_bias), int count, int width) {
    SEEK(hy); SEEK(cy); SEEK(kept); SEEK(input); SEEK(hidden); SEEK(cx); SEEK(input_bias);
    SEEK(hidden_bias);
    PLACE(4);
    C admit = logistic(FROM_INPUT(0) + FROM_HIDDEN(0));
    C forget = logistic(FROM_INPUT(1) + FROM_HIDDEN(1));
    C candidate = tanh(FROM_INPUT(2) + FROM_HIDDEN(2));
    C emit = logistic(FROM_INPUT(3) + FROM_HIDDEN(3));
    C cell = forget * T_LOAD(cx, i) + admit * candidate;
    T_STORE(hy, i, emit * tanh(cell));
    T_STORE(cy, i, cell);
    T_STORE(kept, at, admit);
    T_STORE(kept, at + width, forget);
    T_STORE(kept, at + 2 * width, candidate);
    T_STORE(kept, at + 3 * width, emit);
}

__kernel void lstm_backward(OUT(T, grad_gates), OUT(T, grad_cx), IN(T, grad_hy), IN(T, grad_cy),
                            IN(T, cx), IN(T, cy), IN(T, kept), IN(T, later_h), IN(T, later_c),
                            int count, int width) {
    SEEK(grad_gates); SEEK(grad_cx); SEEK(grad_hy); SEEK(grad_cy); SEEK(cx); SEEK(cy); SEEK(kept);
    SEEK(later_h); SEEK(later_c);
    PLACE(4);
    C admit = T_LOAD(kept, at), forget = T_LOAD(kept, at + width);
    C candidate = T_LOAD(kept, at + 2 * width), emit = T_LOAD(kept, at + 3 * width);
    C squashed = tanh(T_LOAD(cy, i)), grad_h = OR_ZERO(grad_hy, i) + OR_ZERO(later_h, i);
    C grad_c = grad_h * emit * (1 - squashed * squashed) + OR_ZERO(grad_cy, i) + OR_ZERO(later_c, i);
    T_STORE(grad_gates, at, grad_c * candidate * (1 - admit) * admit);
    T_STORE(grad_gates, at + width, grad_c * T_LOAD(cx, i) * (1 - forget) * forget);
    T_STORE(grad_gates, at + 2 * width, grad_c * admit * (1 - candidate * candidate));
    T_STORE(grad_gates, at + 3 * width, grad_h * squashed * (1 - emit) * emit);
    T_STORE(grad_cx, i, grad_c * forget);
}

__kernel void gru(OUT(T, hy), OUT(T, kept), IN(T, input), IN(T, hidden), IN(T, hx),
                  IN(T, input_bias), IN(T, hidden_bias), int count, int width) {
    SEEK(hy); SEEK(kept); SEEK(input); SEEK(hidden); SEEK(hx); SEEK(input_bias); SEEK(hidden_bias);
    PLACE(3);
    C reset = logistic(FROM_INPUT(0) + FROM_HIDDEN(0));
    C keep = logistic(FROM_INPUT(1) + FROM_HIDDEN(1));
    C recalled = FROM_HIDDEN(2), state = T_LOAD(hx, i);
    C fresh = tanh(FROM_INPUT(2) + reset * recalled);
    T_STORE(hy, i, fresh + keep * (state - fresh));
    int to = (i - unit) * 5 + unit;
    T_STORE(kept, to, reset);
    T_STORE(kept, to + width, keep);
    T_STORE(kept, to + 2 * width, fresh);
    T_STORE(kept, to + 3 * width, state);
    T_STORE(kept, to + 4 * width, recalled);
}

__kernel void gru_backward(OUT(T, grad_input), OUT(T, grad_hidden), OUT(T, grad_hx),
                           IN(T, grad_hy), IN(T, kept), IN(T, later_h), int count, int width) {
    SEEK(grad_input); SEEK(grad_hidden); SEEK(grad_hx); SEEK(grad_hy); SEEK(kept); SEEK(later_h);
    PLACE(3);
    int from = (i - unit) * 5 + unit;
    C reset = T_LOAD(kept, from), keep = T_LOAD(kept, from + width);
    C fresh = T_LOAD(kept, from + 2 * width), grad = T_LOAD(grad_hy, i) + OR_ZERO(later_h, i);
    C grad_keep = grad * (T_LOAD(kept, from + 3 * width) - fresh) * (1 - keep) * keep;
    C grad_fresh = grad * (1 - keep) * (1 - fresh * fresh);
    C grad_reset = grad_fresh * T_LOAD(kept, from + 4 * width) * (1 - reset) * reset;
    T_STORE(grad_input, at, grad_reset);
    T_STORE(grad_input, at + width, grad_keep);
    T_STORE(grad_input, at + 2 * width, grad_fresh);
    T_STORE(grad_hidden, at, grad_reset);
    T_STORE(grad_hidden, at + width, grad_keep);
    T_STORE(grad_hidden, at + 2 * width, grad_fresh * reset);
    T_STORE(grad_hx, i, grad * keep);
}
