// One chunk of a line: its total, or if `running`, its running totals from its carry on.
C total = running && chunk ? carries_get((chunk - 1) * carry_stride)
                               : $identity;
for (int i = chunk * $size; i < min((chunk + 1) * $size, count); i++) {
    const C value = x_get(i * stride);
    total = $combine;
    if (running) out_set(i * out_stride, total);
}
if (!running) out_set(chunk * out_stride, total);
