// One work-item's writes: those of a whole line, or of one run of equal keys.
int turn = first;
if (turn && keys_get(turn * key_stride) == keys_get((turn - 1) * key_stride)) break;
do {
    const long key = keys_get(turn * key_stride);
    if ((skips && key == skip) || !CHECK_INDEX(key, size)) { turn++; continue; }
    C total = out_get((int)key * stride);
    do {
        const int origin = by_runs ? order_get(turn * key_stride) : turn;
        const C value = values_get(origin * value_stride);
        total = $combine;
    } while (++turn < count && keys_get(turn * key_stride) == key);
    out_set((int)key * stride, total);
} while (!by_runs && turn < count);
