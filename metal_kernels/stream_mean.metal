// The mean of the normed streams, each under the sigmoid of its logits.

const size_t row = threadgroup_position_in_grid.x;
const uint column = threadgroup_position_in_grid.y * 256 + thread_position_in_threadgroup.x;

if (column < HIDDEN) {
  float sum = 0.0f;
#pragma unroll
  for (uint stream = 0; stream < COUNT; ++stream) {
    const size_t at = (row * COUNT + stream) * HIDDEN + column;
    sum += qn_sigmoid(static_cast<float>(logits[at])) * static_cast<float>(normed[at]);
  }
  mixed[row * HIDDEN + column] = static_cast<T>(sum / float(COUNT));
}
