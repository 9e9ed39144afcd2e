// The skeleton of independent work: a work-item takes $width neighbouring points.
__kernel void $name($parameters, Layout layout) {
    $prologue
    if ($point >= (size_t)layout.points) return;
    $locate
    $visit
}
