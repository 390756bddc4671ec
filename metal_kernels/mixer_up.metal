// The second half of a stream mixer: the sum of the streams' shares, its activation, the product
// with Up, and the gated mean of the streams. Up's rows are short, so eight lanes take one column
// of every stream, for ROWS rows. The first threadgroup also writes the gates.

constexpr uint THREADS = 128;
constexpr uint RUNS = RANK / 8;
typedef qn_pack<float, 8> Run;

threadgroup float activated[ROWS][RANK];

const uint worker = thread_position_in_threadgroup.x;
const uint column = thread_position_in_grid.x / 8;
const size_t first_row = threadgroup_position_in_grid.y * ROWS;
const uint rows = metal::min(uint(ROWS), numbers[0] - threadgroup_position_in_grid.y * ROWS);

#pragma unroll
for (uint n = 0; n < ROWS * ((RANK + COUNT + THREADS - 1) / THREADS); ++n) {
  const uint r = n % ROWS;
  const uint output = n / ROWS * THREADS + worker;
  const size_t row = first_row + metal::min(r, rows - 1);
  float sum = 0.0f;
#pragma unroll
  for (uint stream = 0; stream < COUNT; ++stream) {
    sum += shares[(row * COUNT + stream) * (RANK + COUNT) + output % (RANK + COUNT)];
  }
  if (output < RANK) {
    activated[r][output] = qn_silu(sum / float(COUNT));
  } else if (output < RANK + COUNT && r < rows && threadgroup_position_in_grid.x == 0) {
    next_gates[row * COUNT + output - RANK] = 2.0f * qn_sigmoid(sum / float(COUNT));
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

float dots[ROWS][COUNT] = {};
#pragma unroll
for (uint turn = 0; turn < (RUNS + 7) / 8; ++turn) {
  const uint run = turn * 8 + worker % 8;
  if (RUNS % 8 == 0 || run < RUNS) {
    Run inputs[ROWS];
#pragma unroll
    for (uint n = 0; n < ROWS * 8; ++n) {
      inputs[n / 8].values[n % 8] = activated[n / 8][run * 8 + n % 8];
    }
#pragma unroll
    for (uint stream = 0; stream < COUNT; ++stream) {
      const size_t at = (size_t(stream) * HIDDEN + column) * RUNS + run;
      const Run weights = qn_weights<T, BITS, GROUP>(packed, scales, offsets, at);
#pragma unroll
      for (uint r = 0; r < ROWS; ++r) {
        dots[r][stream] = qn_dot(weights, inputs[r], dots[r][stream]);
      }
    }
  }
}

// Each of the eight lanes finishes one row.
float own[COUNT] = {};
#pragma unroll
for (uint n = 0; n < ROWS * COUNT; ++n) {
  const float sum = qn_sum_of_eight(dots[n / COUNT][n % COUNT]);
  own[n % COUNT] = n / COUNT == worker % 8 ? sum : own[n % COUNT];
}
if (worker % 8 < rows) {
  const size_t row = first_row + worker % 8;
  float sum = 0.0f;
#pragma unroll
  for (uint stream = 0; stream < COUNT; ++stream) {
    const float value = static_cast<float>(normed[(row * COUNT + stream) * HIDDEN + column]);
    sum += qn_sigmoid(own[stream]) * value;
  }
  mixed[row * HIDDEN + column] = static_cast<T>(sum / float(COUNT));
}
