// Adds each sequence's biases and penalties to its logits. A threadgroup takes SPAN tokens of one
// position, and first spreads out what the sequence's row of `table` lists for them.

constexpr uint THREADS = 256;

threadgroup float counts[SPAN];
threadgroup float biases[SPAN];

const uint worker = thread_position_in_threadgroup.x;
const uint length = uint(logits_shape[1]);
const uint size = uint(logits_shape[2]);
const uint width = uint(table_shape[1]);
const size_t position = threadgroup_position_in_grid.x;
const size_t row = position / length * width;
const uint first = threadgroup_position_in_grid.y * SPAN;

for (uint i = worker; i < SPAN; i += THREADS) {
  counts[i] = 0.0f;
  biases[i] = 0.0f;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
for (uint at = LISTED + 3 * worker; at < width; at += 3 * THREADS) {
  const uint place = table[row + at] - first;
  // A spare entry is all zeros.
  if (place < SPAN && (table[row + at + 1] | table[row + at + 2]) != 0) {
    counts[place] = as_type<float>(table[row + at + 1]);
    biases[place] = as_type<float>(table[row + at + 2]);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (worker == 0) {
  const uint most = uint(unrecorded_shape[1]);
  for (uint n = 0; n <= most - length + position % length; ++n) {
    const uint place = uint(unrecorded[position / length * most + n]) - first;
    if (place < SPAN) {
      counts[place] += 1.0f;
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const float repetition = as_type<float>(table[row + REPETITION]);
const float presence = as_type<float>(table[row + PRESENCE]);
const float frequency = as_type<float>(table[row + FREQUENCY]);
for (uint i = worker; i < SPAN && first + i < size; i += THREADS) {
  const float logit = static_cast<float>(logits[position * size + first + i]) + biases[i];
  const float scaled = logit > 0.0f ? logit / repetition : logit * repetition;
  penalized[position * size + first + i] =
      counts[i] > 0.0f ? scaled - presence - frequency * counts[i] : logit;
}
