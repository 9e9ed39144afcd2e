// One feature of one bag: up to `most` of its words, after the `done` that earlier launches took.
const long first = offsets_get(bag), last = bag + 1 < bags ? offsets_get(bag + 1) : count;
if (!CHECK_INDEX(first, bag ? last + 1 : 1) || !CHECK_INDEX(last, count + 1)) break;
C total = 0;
if (done) { total = totals_get(0); size = sizes_get(0); chosen = choices_get(0); }
for (long i = first + done; i < min(last, first + done + most); i++) {
    const long word = words_get((int)i);
    if ((padding >= 0 && word == padding) || !CHECK_INDEX(word, vocabulary)) continue;
    const C value = table_get((int)word * stride);
    if (mode != $max) total += weighted ? value * weights_get((int)i) : value;
    else if (!size || value > total) { total = value; chosen = word; }
    size++;
}
out = finishes && mode == $mean && size ? total / size : total;
