// What the models of the makers' instructions share. A model is written from its maker's
// description of who holds which element, and uses nothing of the fragments that it tests.
//
// Lanes see each other's registers by posting them in local memory. All teams of a work-group
// must therefore meet every instruction together. Loops stay rolled, since PoCL's time to build
// grows steeply with the number of barriers.

#define POSTED 16
typedef struct { uint lane; __local uint *board; } Team;
#define JOIN(team)                            \
    __local uint boards[ITEMS * POSTED];      \
    const Team team = {get_local_id(0) % LANES, boards + get_local_id(0) / LANES * LANES * POSTED}
#define UNROLLED _Pragma("nounroll") for

static void post(const Team team, const uint16 words) {
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore16(words, team.lane, team.board);
    barrier(CLK_LOCAL_MEM_FENCE);
}

static uint word_of(const Team team, const int lane, const int word) {
    return team.board[lane * POSTED + word];
}

// A lane's 16-bit float, counted from the low half of its first word.
__attribute__((noinline)) static float half_of(const Team team, const int lane, const int index) {
    const ushort bits = word_of(team, lane, index / 2) >> index % 2 * 16;
    return BFLOAT ? bfloat_to_float(bits) : vload_half(0, (const half *)&bits);
}
