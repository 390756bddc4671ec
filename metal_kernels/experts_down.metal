// The weighted sum of the down projections of each token's TOP experts and of the shared one.
// Group y is the token. A threadgroup computes COLUMNS outputs, and its GROUPS SIMD groups take
// turns at the experts.

threadgroup float partial[GROUPS][COLUMNS];

const uint lane = thread_index_in_simdgroup;
const uint group = simdgroup_index_in_threadgroup;
const size_t row = threadgroup_position_in_grid.y;
const uint column = threadgroup_position_in_grid.x * COLUMNS;

float sums[COLUMNS] = {};
#pragma unroll 1
for (uint rank = group; rank <= TOP; rank += GROUPS) {
  const size_t pair = row * (TOP + 1) + rank;
  const float weight = weights[pair];
  qn_pack<float, COLUMNS> dots;
  if (rank < TOP) {
    const size_t first = size_t(chosen[row * TOP + rank]) * HIDDEN + column;
    dots = qn_dots<T, BITS, GROUP, WIDTH, COLUMNS, TAKE>(
        activated + pair * WIDTH, packed, scales, offsets, first, COLUMNS / 2, lane);
  } else {
    dots = qn_dots<T, SHARED_BITS, SHARED_GROUP, WIDTH, COLUMNS, TAKE>(
        activated + pair * WIDTH, shared_packed, shared_scales, shared_offsets, column,
        COLUMNS / 2, lane);
  }
#pragma unroll
  for (uint i = 0; i < COLUMNS; ++i) {
    sums[i] += weight * dots.values[i];
  }
}

#pragma unroll
for (uint i = 0; i < COLUMNS; ++i) {
  const float sum = simd_sum(sums[i]);
  if (lane == 0) {
    partial[group][i] = sum;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (group == 0 && lane < COLUMNS) {
  float total = 0.0f;
#pragma unroll
  for (uint part = 0; part < GROUPS; ++part) {
    total += partial[part][lane];
  }
  combined[row * HIDDEN + column + lane] = static_cast<T>(total);
}
