// Each row's best tokens, best first and the lowest number on a tie. One threadgroup per row.
// They lie in the blocks of 256 logits with the highest maxima, so the first turn picks those
// blocks, and the second picks tokens within them.

constexpr uint THREADS = 256;
constexpr uint NONE = 0xffffffffu;

// Alternate ranks use alternate halves, so that one barrier a rank is enough.
threadgroup float leading_values[2][THREADS / 32];
threadgroup uint leading_places[2][THREADS / 32];
threadgroup uint blocks[MOST];

const uint worker = thread_position_in_threadgroup.x;
const size_t row = threadgroup_position_in_grid.x;
const uint size = uint(logits_shape[1]);
const uint block_count = uint(maxima_shape[1]);
const uint count = numbers[0];

for (uint turn = 0; turn < 2; ++turn) {
  const uint ranks = turn ? count : metal::min(count, block_count);
  const uint share = turn ? metal::min(count, block_count) : (block_count + THREADS - 1) / THREADS;
  float last_value = INFINITY;
  uint last_place = NONE;
  float best = -INFINITY;
  uint place = NONE;
  for (uint rank = 0; rank < ranks; ++rank) {
    // Only the thread whose candidate was just taken needs another.
    if (rank == 0 || place == last_place) {
      best = -INFINITY;
      place = NONE;
#pragma unroll 4
      for (uint n = 0; n < share; ++n) {
        const uint at = (turn ? blocks[n] : n) * THREADS + worker;
        const uint inside = metal::min(at, (turn ? size : block_count) - 1);
        const float value = turn ? static_cast<float>(logits[row * size + inside])
                                 : static_cast<float>(maxima[row * block_count + inside]);
        const bool is_left = rank == 0 || qn_outranks(last_value, last_place, value, at);
        if (at == inside && is_left && qn_outranks(value, at, best, place)) {
          best = value;
          place = at;
        }
      }
    }
    const float highest = simd_max(best);
    const uint first = simd_min(best == highest ? place : NONE);
    if (thread_index_in_simdgroup == 0) {
      leading_values[rank % 2][simdgroup_index_in_threadgroup] = highest;
      leading_places[rank % 2][simdgroup_index_in_threadgroup] = first;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    last_value = -INFINITY;
    last_place = NONE;
#pragma unroll
    for (uint n = 0; n < THREADS / 32; ++n) {
      const float value = leading_values[rank % 2][n];
      const uint at = leading_places[rank % 2][n];
      if (qn_outranks(value, at, last_value, last_place)) {
        last_value = value;
        last_place = at;
      }
    }
    const uint winner = last_place == NONE ? 0 : last_place;  // In range even among NaNs.
    if (worker == 0 && turn == 0) {
      blocks[rank] = winner;
    } else if (worker == 0) {
      tokens[row * count + rank] = winner;
      values[row * count + rank] = last_value;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
