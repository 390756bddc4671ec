// The indexer's queries, and for each token the key of the block that would end with it: an RMS
// norm and then RoPE. One SIMD group per token and head; the last head is the key, whose group also
// writes the raw keys and their angles. A "place" counts the window's rows and then the tokens.

constexpr uint PAST = BLOCK - 1;
constexpr uint ENTRY = DIM + PAIRS;
constexpr uint PER_LANE = (DIM + 31) / 32;

const uint tokens = uint(projected_shape[1]);
const size_t row = threadgroup_position_in_grid.x;
const size_t batch = threadgroup_position_in_grid.x / tokens;
const uint token = threadgroup_position_in_grid.x % tokens;
const uint head = thread_position_in_grid.y;
const uint lane = thread_index_in_simdgroup;
const bool is_key = head == HEADS;
const uint start = WIDTH - (HEADS + 1 - head) * DIM;
const uint first = is_key ? token : token + PAST;  // The first place of the mean.
const uint gain = is_key ? DIM : 0;

// This head's features at a place, followed by the angles.
#define ROW_OF(place) (batch * tokens + (place) - PAST)
#define ENTRY_AT(place, column)                                                               \
  ((place) < PAST   ? window[(batch * PAST + (place)) * ENTRY + (column)]                     \
   : (column) < DIM ? static_cast<float>(projected[ROW_OF(place) * WIDTH + start + (column)]) \
                    : angles[ROW_OF(place) * PAIRS + (column) - DIM])

float values[PER_LANE] = {};
float partners[PER_LANE] = {};
float squares = 0.0f;
#pragma unroll
for (uint i = 0; i < PER_LANE; ++i) {
  const uint column = i * 32 + lane;
  const uint other = column < PAIRS ? column + PAIRS : column - PAIRS;
#pragma unroll
  for (uint n = 0; n < BLOCK; ++n) {
    if (column < DIM && (is_key || n == 0)) {
      const float share = is_key ? 1.0f / float(BLOCK) : 1.0f;
      values[i] += share * ENTRY_AT(first + n, column);
      partners[i] += column < 2 * PAIRS ? share * ENTRY_AT(first + n, other) : 0.0f;
    }
  }
  partners[i] *= column < 2 * PAIRS ? gains[gain + other] : 0.0f;
  squares += values[i] * values[i];
}
const float scale = metal::precise::rsqrt(simd_sum(squares) / float(DIM) + EPS);

#pragma unroll
for (uint i = 0; i < PER_LANE; ++i) {
  const uint column = i * 32 + lane;
  if (column < DIM) {
    float result = values[i] * gains[gain + column];
    if (column < 2 * PAIRS) {
      const float angle = ENTRY_AT(first, DIM + column % PAIRS);
      const float partner = column < PAIRS ? -partners[i] : partners[i];
      result = MAGNITUDE *
               (result * metal::precise::cos(angle) + partner * metal::precise::sin(angle));
    }
    if (is_key) {
      block_keys[row * DIM + column] = static_cast<T>(scale * result);
    } else {
      queries[(row * HEADS + head) * DIM + column] = static_cast<T>(scale * result);
    }
  }
}

if (is_key) {
  // The first token also copies the window.
  for (uint place = token == 0 ? 0 : token + PAST; place <= token + PAST; ++place) {
    for (uint column = lane; column < ENTRY; column += 32) {
      const float entry = ENTRY_AT(place, column);
      seen[(batch * (PAST + tokens) + place) * ENTRY + column] = entry;
      if (place >= tokens) {
        next_window[(batch * PAST + place - tokens) * ENTRY + column] = entry;
      }
    }
  }
}
#undef ENTRY_AT
#undef ROW_OF
