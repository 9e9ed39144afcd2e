// Combines a block of sorted values, or of the level below's blocks, if it has only one key.
if (keys_get((block << shift) * key_stride) != keys_get((((block + 1) << shift) - 1) * key_stride))
    break;
C total = 0;
for (int i = 0; i < 1 << $bits; i++) {
    const int part = (block << $bits) + i;
    const C value = shift > $bits ? blocks_get((below + part) * block_stride)
                                  : values_get((int)order_get(part * key_stride) * value_stride);
    total = i ? ($combine) : value;
}
blocks_set((level + block) * block_stride, total);
