// Connectionist temporal classification (Graves and others, 2006), in logarithms.
//
// A target of n labels has 2n + 1 states: the labels, with a blank before, between and after them.
// `plan` holds three numbers for each sample: its frames, its labels, and where those start.

typedef T_C C;

static inline C log_add(C a, C b, C c) {
    const C top = fmax(a, fmax(b, c)), shift = top == -INFINITY ? 0 : top;
    return log(exp(a - shift) + exp(b - shift) + exp(c - shift)) + shift;
}

#define LABEL(state) ((state) & 1 ? labels[start + (state) / 2] : blank)

// Fills `paths` with alpha, or `backwards` with beta. A work-group takes one sample.
__kernel void sweep(IN(T, scores), IN(long, labels), IN(int, plan), OUT(T, paths), OUT(T, losses),
                    int batch, int classes, int longest, int widest, int blank, int backwards,
                    ERRORS) {
    SEEK(scores); SEEK(labels); SEEK(plan); SEEK(paths); SEEK(losses);
    const int sample = GROUP_NUMBER(get_local_size(0)), pace = backwards ? -1 : 1;
    const int frames = plan[3 * sample], states = 2 * plan[3 * sample + 1] + 1;
    const int start = plan[3 * sample + 2];
    __global T* own = paths + sample * longest * widest;
    for (int turn = 0; turn < frames; turn++) {
        const int frame = backwards ? frames - 1 - turn : turn;
        for (int n = get_local_id(0); n < states; n += get_local_size(0)) {
            const int state = backwards ? states - 1 - n : n;
            const int before = (frame - pace) * widest + state;
            const long label = LABEL(state);
            C total = n < 2 ? 0 : -INFINITY;
            if (turn) {
                const bool skips = n > 1 && LABEL(state - 2 * pace) != label;
                total = log_add(own[before], n ? own[before - pace] : -INFINITY,
                                skips ? own[before - 2 * pace] : -INFINITY);
            }
            if (CHECK_INDEX(label, classes))
                total += scores[(frame * batch + sample) * classes + label];
            own[frame * widest + state] = total;
        }
        barrier(CLK_GLOBAL_MEM_FENCE);
    }
    if (backwards || get_local_id(0)) return;
    const int end = (frames - 1) * widest + states - 1;
    if (!frames) losses[sample] = states > 1 ? INFINITY : 0;
    else losses[sample] = -log_add(own[end], states > 1 ? own[end - 1] : -INFINITY, -INFINITY);
}

__kernel void gradient(IN(T, scores), IN(long, labels), IN(int, plan), IN(T, alpha), IN(T, beta),
                       IN(T, losses), IN(T, grad), OUT(T, out), int batch, int classes,
                       int longest, int widest, int blank, int zero_infinity) {
    SEEK(scores); SEEK(labels); SEEK(plan); SEEK(alpha); SEEK(beta); SEEK(losses); SEEK(grad);
    SEEK(out);
    const int i = get_global_id(0);
    if (i >= longest * batch * classes) return;
    const int label = i % classes, sample = i / classes % batch, frame = i / classes / batch;
    const int states = 2 * plan[3 * sample + 1] + 1, start = plan[3 * sample + 2];
    const C loss = losses[sample], score = scores[i];
    if (frame >= plan[3 * sample] || (zero_infinity && loss == INFINITY)) {
        out[i] = 0;
        return;
    }
    const int row = (sample * longest + frame) * widest;
    C through = -INFINITY;
    for (int state = 0; state < states; state++)
        if (LABEL(state) == label)
            through = log_add(through, alpha[row + state] + beta[row + state], -INFINITY);
    out[i] = (exp(score) - exp(through + loss - score)) * grad[sample];
}
