// Joins the parts of `attention_parts`, and applies the output gate if GATED. One threadgroup per
// sequence, head and token, whose SIMD groups take the parts in turn. There are at most 256 parts.

constexpr uint GROUPS = 8;
constexpr uint PER_LANE = DIM / 32;
constexpr uint TOGETHER = 4;  // Parts that are read at once, to overlap their latency.

threadgroup float logs[32 * GROUPS];
threadgroup float partial[GROUPS][DIM];

const uint tokens = uint(log_masses_shape[2]);
const uint parts = uint(log_masses_shape[3]);
const uint query = threadgroup_position_in_grid.x;
const size_t first = size_t(query) * parts;
const uint lane = thread_index_in_simdgroup;
const uint column = thread_position_in_threadgroup.x;

if (column < parts) {
  logs[column] = log_masses[first + column];
}
threadgroup_barrier(mem_flags::mem_threadgroup);
float highest = -INFINITY;
for (uint part = lane; part < parts; part += 32) {
  highest = metal::max(highest, logs[part]);
}
highest = simd_max(highest);
float total = 0.0f;
for (uint part = lane; part < parts; part += 32) {
  total += metal::precise::exp(logs[part] - highest);
}
total = simd_sum(total);

float sums[PER_LANE] = {};
for (uint start = simdgroup_index_in_threadgroup; start < parts; start += TOGETHER * GROUPS) {
  float values[TOGETHER][PER_LANE];
#pragma unroll
  for (uint n = 0; n < TOGETHER * PER_LANE; ++n) {
    const uint part = metal::min(start + n / PER_LANE * GROUPS, parts - 1);
    values[n / PER_LANE][n % PER_LANE] = means[(first + part) * DIM + n % PER_LANE * 32 + lane];
  }
#pragma unroll
  for (uint n = 0; n < TOGETHER; ++n) {
    const uint part = start + n * GROUPS;
    const float weight = part < parts ? metal::precise::exp(logs[part] - highest) : 0.0f;
#pragma unroll
    for (uint i = 0; i < PER_LANE; ++i) {
      sums[i] += weight * values[n][i];
    }
  }
}
#pragma unroll
for (uint i = 0; i < PER_LANE; ++i) {
  partial[simdgroup_index_in_threadgroup][i * 32 + lane] = sums[i];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

if (column < DIM) {
  const size_t row = query / (HQ * tokens) * tokens + query % tokens;
  const uint head = query / tokens % HQ;
  float result = 0.0f;
#pragma unroll
  for (uint group = 0; group < GROUPS; ++group) {
    result += partial[group][column];
  }
  if (GATED) {
    const size_t gate = row * uint(projected_shape[2]) + (2 * head + 1) * DIM + column;
    result *= qn_sigmoid(static_cast<float>(projected[gate]));
  }
  attended[(row * HQ + head) * DIM + column] = static_cast<T>(result / total);
}
