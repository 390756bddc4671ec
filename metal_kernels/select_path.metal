// Picks one candidate at each position, from left to right: the one whose own score, plus its link
// to the token picked before it, is highest. One threadgroup per sequence.

constexpr uint SIMD_GROUPS = 256 / 32;
threadgroup float totals[CANDIDATES];

const size_t batch = threadgroup_position_in_grid.x;
const uint length = uint(candidates_shape[1]);
const uint lane = thread_index_in_simdgroup;

size_t previous = size_t(anchors[batch]);
for (size_t row = batch * length; row < (batch + 1) * length; ++row) {
  for (uint n = simdgroup_index_in_threadgroup; n < CANDIDATES; n += SIMD_GROUPS) {
    const size_t token = size_t(candidates[row * CANDIDATES + n]);
    float link = 0.0f;
    for (uint i = lane; i < RANK; i += 32) {
      link += static_cast<float>(predecessors[previous * RANK + i]) *
              static_cast<float>(hidden[row * RANK + i]) *
              static_cast<float>(successors[token * RANK + i]);
    }
    link = simd_sum(link);
    if (lane == 0) {
      totals[n] = scores[row * CANDIDATES + n] + link;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint best = 0;
  for (uint n = 1; n < CANDIDATES; ++n) {
    best = totals[n] > totals[best] ? n : best;
  }
  previous = size_t(candidates[row * CANDIDATES + best]);
  if (thread_position_in_threadgroup.x == 0) {
    path[row] = int(previous);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
