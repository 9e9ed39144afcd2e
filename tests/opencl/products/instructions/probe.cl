// Uses every part of the fragment interface once: out = round(a @ b.T) @ c.T, and its rows' sums.
// Each of the three is the far corner of a 32 x 32 slab. `across` has a bit for each.

#define ITEMS LANES

__kernel void probe(IN(ushort, inputs), OUT(float, out), OUT(float, totals), OUT(ushort, rounded),
                    const int across) {
    SEEK(inputs); SEEK(out); SEEK(totals); SEEK(rounded);
    DECLARE_CHUNKS(chunks, 3 * 128);
    JOIN(team);
    for (int i = team.lane; i < 3 * 128; i += LANES) {
        Pending pending;
        __local uint4 *to = chunks + chunk_at(i / 4, i % 4, 4);
        start_copy(&pending, to, inputs, 8 * i, true);
        land_copy(&pending, to);
    }
    end_copies();
    await_copies(0);
    barrier(CLK_LOCAL_MEM_FENCE);
#define CORNER(i) (Slab){chunks + 128 * (i), 4, !(across >> (i) & 1)}, 16, 16
    Left left = load_left(team, CORNER(0));
    Sums sums;
    UNROLLED(int i = 1; i < 3; i++) {
        CLEAR(sums);
        multiply_add(team, &sums, left, load_right(team, CORNER(i)));
        left = as_left(team, sums);
    }
    UNROLLED(int e = 0; e < SUMS; e++)
        out[OWN_ROW(team.lane, SUM_SLOT(e)) * 16 + SUM_COLUMN(team.lane, e)] = sums.e[e];
    UNROLLED(int w = 0; w < LEFT_WORDS; w++) {
        const int at = OWN_ROW(team.lane, LEFT_SLOT(w)) * 16 + LEFT_STEP(team.lane, w);
        vstore2(as_ushort2(left.w[w]), 0, rounded + at);
    }
    UNROLLED(int r = 0; r < ROWS; r++) {
        float total = 0;
        UNROLLED(int e = 0; e < SUMS; e++) total += SUM_SLOT(e) == r ? sums.e[e] : 0;
        UNROLLED(int far = PEER_DISTANCE; far < PEERS * PEER_DISTANCE; far *= 2)
            total += swap(team, total, far);
        totals[OWN_ROW(team.lane, r)] = total;
    }
}
