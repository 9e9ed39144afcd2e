// One output of one pass of Stockham's transform, which merges `radix` transforms of length `done`.
const int length = done * radix, turn = position % length, apart = size / radix;
int from = position / length * done + position % done, root = 0;
C re = 0, im = 0;
for (int i = 0; i < radix; i++, from += apart) {
    // What a half spectrum leaves out are the conjugates of what it holds.
    const int at = (from < stored ? from : size - from) * stride;
    const C x = x_get(at), y = !from_complex ? 0 : from < stored ? x_get(at + 1) : -x_get(at + 1);
    const int entry = 2 * root * (size / length);
    const C c = roots_get(entry), s = roots_get(entry + 1);
    re += x * c - y * s;
    im += x * s + y * c;
    root += turn - (root + turn < length ? 0 : length);
}
out_set(0, re * scale);
if (to_complex) out_set(1, im * scale);
