// Routes each token, and computes silu(gate) * up for its TOP experts and then the shared one.
// Group y is one expert of one token, and finds that expert itself, which costs less than a launch.
// Each of its GROUPS SIMD groups computes COLUMNS of the WIDTH activations.

threadgroup uint found[1];

const uint lane = thread_index_in_simdgroup;
const uint group = simdgroup_index_in_threadgroup;
const size_t pair = threadgroup_position_in_grid.y;
const size_t row = threadgroup_position_in_grid.y / (TOP + 1);
const uint rank = threadgroup_position_in_grid.y % (TOP + 1);
const uint column = (threadgroup_position_in_grid.x * GROUPS + group) * COLUMNS;

if (group == 0 && rank < TOP) {
  const uint expert = qn_ranked_expert<T, EXPERTS>(logits + row * LOGITS, rank + 1, lane);
  if (lane == rank) {
    found[0] = expert;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

qn_pack<float, 2 * COLUMNS> sums;
if (rank < TOP) {
  const size_t first = size_t(found[0]) * 2 * WIDTH + column;
  sums = qn_dots<T, BITS, GROUP, HIDDEN, 2 * COLUMNS, TAKE>(
      x + row * HIDDEN, packed, scales, offsets, first, WIDTH, lane);
} else {
  if (column == 0) {
    qn_route<T, EXPERTS, TOP, NORMALIZE>(logits + row * LOGITS, chosen + row * TOP,
                                         weights + row * (TOP + 1), lane);
  }
  sums = qn_dots<T, SHARED_BITS, SHARED_GROUP, HIDDEN, 2 * COLUMNS, TAKE>(
      x + row * HIDDEN, shared_packed, shared_scales, shared_offsets, column, WIDTH, lane);
}

float gate = 0.0f;
float up = 0.0f;
#pragma unroll
for (uint i = 0; i < COLUMNS; ++i) {
  const float gate_sum = simd_sum(sums.values[i]);
  const float up_sum = simd_sum(sums.values[COLUMNS + i]);
  gate = lane == i ? gate_sum : gate;
  up = lane == i ? up_sum : up;
}
if (lane < COLUMNS) {
  activated[pair * WIDTH + column + lane] = static_cast<T>(qn_silu(gate) * up);
}
