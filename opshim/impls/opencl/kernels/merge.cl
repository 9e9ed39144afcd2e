// An element's rank in the merged run is its rank in its own, plus the number that precede it in
// each of the others. Only the first `keep` of a run can matter, and only they are ever written.
const int own = position - position % run, family = position - position % width;
int rank = position - own;
if (rank >= keep) break;
const T_keys_C value = keys_get(position * stride);
for (int other = family; other < min(family + width, count) && rank < keep; other += run) {
    int low = 0, high = other == own ? 0 : min(min(run, count - other), keep);
    while (low < high) {
        const int middle = (low + high) >> 1;
        const T_keys_C rival = keys_get((other + middle) * stride);
        const bool below = BELOW(rival, value), above = BELOW(value, rival);
        if (below == above ? other < own : descending ? above : below) low = middle + 1;
        else high = middle;
    }
    rank += low;
}
if (rank >= keep) break;
merged_set((family + rank) * merged_stride, value);
order_set((family + rank) * merged_stride, run == 1 ? position : origins_get(position * stride));
