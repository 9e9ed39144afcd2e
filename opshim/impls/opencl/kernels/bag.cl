// One feature of one bag.
const long first = offsets_get(bag), last = bag + 1 < bags ? offsets_get(bag + 1) : count;
if (!CHECK_INDEX(first, bag ? last + 1 : 1) || !CHECK_INDEX(last, count + 1)) break;
C total = 0;
for (int i = first; i < last; i++) {
    const long word = words_get(i);
    if ((padding >= 0 && word == padding) || !CHECK_INDEX(word, vocabulary)) continue;
    const C value = table_get((int)word * stride);
    if (mode != $max) total += weighted ? value * weights_get(i) : value;
    else if (!size || value > total) { total = value; chosen = word; }
    size++;
}
out = mode == $mean && size ? total / size : total;
