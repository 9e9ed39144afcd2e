// The skeleton of work on lists of tensors: a work-group takes one chunk of one row of the table.
typedef struct { int $members; } row_t;
typedef struct { row_t row[$rows]; } table_t;
typedef struct { C row[$rows][$numbers]; } numbers_t;

__kernel void batch($parameters) {
    const int group_ = GROUP_NUMBER(GROUP), chunk = done_ + group_;
    row_t row_;
    $prologue
    const bool aligned_ = ($offsets) % 4 == 0;
    const int first_ = (group_ - row_.first) * (GROUP * 4 * $quads);
    const int end_ = min(row_.count, first_ + GROUP * 4 * $quads);
    const int whole_ = aligned_ ? end_ & ~3 : first_;
    for (int at_ = first_ + 4 * get_local_id(0); at_ < whole_; at_ += 4 * GROUP) {
        $vector
    }
    for (int at_ = whole_ + get_local_id(0); at_ < end_; at_ += GROUP) {
        $single
    }
    $after
}
