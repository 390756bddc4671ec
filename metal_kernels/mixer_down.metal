// The first half of a stream mixer: the previous block's write, each stream's RMS norm, and each
// stream's share of the products with Down and Inject. A threadgroup takes one stream of ROWS rows
// for OUTPUTS rows of a matrix. The norm's scale is applied after the products, so every
// threadgroup finds it along the way, and none waits for another.

constexpr uint THREADS = 32 * GROUPS;
constexpr uint RUNS = HIDDEN / 8;
constexpr uint ACROSS = (RANK + COUNT + OUTPUTS - 1) / OUTPUTS;  // Threadgroups for one stream.
typedef qn_pack<float, 8> Run;

threadgroup float partial[ROWS][OUTPUTS + 1][GROUPS];

const uint worker = thread_position_in_threadgroup.x;
const uint first_output = threadgroup_position_in_grid.x * OUTPUTS;
const uint stream = threadgroup_position_in_grid.y;
const size_t first_row = threadgroup_position_in_grid.z * ROWS;
const uint rows = metal::min(uint(ROWS), numbers[0] - threadgroup_position_in_grid.z * ROWS);

float dots[ROWS][OUTPUTS + 1] = {};  // The last of each row is its sum of squares.
#pragma unroll 1
for (uint run = worker; run < RUNS; run += THREADS) {
  const Run gains = qn_run(gain, stream * RUNS + run);
  Run inputs[ROWS] = {};
#pragma unroll
  for (uint r = 0; r < ROWS; ++r) {
    if (r == 0 || r < rows) {
      const size_t at = (first_row + r) * COUNT + stream;
      const Run old = qn_run(streams, at * RUNS + run);
      const Run added = qn_run(update, (first_row + r) * RUNS + run);
#pragma unroll
      for (uint i = 0; i < 8; ++i) {
        const float total = old.values[i] + gates[at] * added.values[i];
        dots[r][OUTPUTS] += total * total;
        inputs[r].values[i] = total * gains.values[i];
      }
    }
  }
  // Each branch holds a whole loop, so that its loads overlap.
  if (first_output < RANK) {
#pragma unroll
    for (uint o = 0; o < OUTPUTS; ++o) {
      const size_t at = (size_t(first_output + o) * COUNT + stream) * RUNS + run;
      const Run weights = qn_weights<T, BITS, GROUP>(packed, scales, offsets, at);
#pragma unroll
      for (uint r = 0; r < ROWS; ++r) {
        dots[r][o] = qn_dot(weights, inputs[r], dots[r][o]);
      }
    }
  } else {
#pragma unroll
    for (uint o = 0; o < OUTPUTS; ++o) {
      const size_t output = metal::min(first_output + o - RANK, uint(COUNT - 1));
      const Run weights = qn_run(inject, (output * COUNT + stream) * RUNS + run);
#pragma unroll
      for (uint r = 0; r < ROWS; ++r) {
        dots[r][o] = qn_dot(weights, inputs[r], dots[r][o]);
      }
    }
  }
}

#pragma unroll
for (uint n = 0; n < ROWS * (OUTPUTS + 1); ++n) {
  const uint r = n / (OUTPUTS + 1);
  const float sum = simd_sum(dots[r][n % (OUTPUTS + 1)]);
  if (thread_index_in_simdgroup == 0) {
    partial[r][n % (OUTPUTS + 1)][simdgroup_index_in_threadgroup] = sum;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint r = 0; r < rows; ++r) {
  float squares = 0.0f;
  float product = 0.0f;
#pragma unroll
  for (uint group = 0; group < GROUPS; ++group) {
    squares += partial[r][OUTPUTS][group];
    product += partial[r][worker % OUTPUTS][group];
  }
  const float scale = metal::precise::rsqrt(squares / float(HIDDEN) + EPS);
  const size_t at = (first_row + r) * COUNT + stream;
  if (worker < OUTPUTS && first_output + worker < RANK + COUNT) {
    shares[at * (RANK + COUNT) + first_output + worker] = product * scale;
  }
  // The threadgroups of a stream divide the writing among them.
  for (uint column = thread_position_in_grid.x; column < HIDDEN; column += ACROSS * THREADS) {
    const float added = static_cast<float>(update[(first_row + r) * HIDDEN + column]);
    const float total = static_cast<float>(streams[at * HIDDEN + column]) + gates[at] * added;
    written[at * HIDDEN + column] = static_cast<T>(total);
    normed[at * HIDDEN + column] = static_cast<T>(total * scale * gain[stream * HIDDEN + column]);
  }
}
