// Attention's output times the sigmoid of the gate that follows each query head.

const uint width = uint(projected_shape[2]);
const size_t row = threadgroup_position_in_grid.x;
const uint column = threadgroup_position_in_grid.y * 256 + thread_position_in_threadgroup.x;

if (column < HQ * DIM) {
  const uint place = (2 * (column / DIM) + 1) * DIM + column % DIM;
  const float gate = qn_sigmoid(static_cast<float>(projected[row * width + place]));
  const size_t at = row * HQ * DIM + column;
  gated[at] = static_cast<T>(static_cast<float>(attended[at]) * gate);
}
