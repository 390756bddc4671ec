// Joins the parts of `attention_parts`, and applies the output gate if GATED. One threadgroup per
// sequence, head and token, whose SIMD groups take the parts in turn.

constexpr uint GROUPS = 8;
constexpr uint PER_LANE = DIM / 32;

threadgroup float partial[GROUPS][DIM];

const uint tokens = uint(log_masses_shape[2]);
const uint parts = uint(log_masses_shape[3]);
const uint query = threadgroup_position_in_grid.x;
const size_t first = size_t(query) * parts;
const uint lane = thread_index_in_simdgroup;

float highest = -INFINITY;
for (uint part = lane; part < parts; part += 32) {
  highest = metal::max(highest, log_masses[first + part]);
}
highest = simd_max(highest);
float total = 0.0f;
for (uint part = lane; part < parts; part += 32) {
  total += metal::precise::exp(log_masses[first + part] - highest);
}
total = simd_sum(total);

float sums[PER_LANE] = {};
#pragma unroll 4
for (uint part = simdgroup_index_in_threadgroup; part < parts; part += GROUPS) {
  const float weight = metal::precise::exp(log_masses[first + part] - highest);
#pragma unroll
  for (uint i = 0; i < PER_LANE; ++i) {
    sums[i] += weight * means[(first + part) * DIM + i * 32 + lane];
  }
}
#pragma unroll
for (uint i = 0; i < PER_LANE; ++i) {
  partial[simdgroup_index_in_threadgroup][i * 32 + lane] = sums[i];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const uint column = thread_position_in_threadgroup.x;
if (column < DIM) {
  const size_t row = query / (HQ * tokens) * tokens + query % tokens;
  const uint head = query / tokens % HQ;
  float result = 0.0f;
#pragma unroll
  for (uint group = 0; group < GROUPS; ++group) {
    result += partial[group][column];
  }
  if (GATED) {
    const size_t gate = (row * 2 * (HQ + HKV) + 2 * head + 1) * DIM + column;
    result *= qn_sigmoid(static_cast<float>(projected[gate]));
  }
  attended[(row * HQ + head) * DIM + column] = static_cast<T>(result / total);
}
