// Moves each sequence's window of keys and values on by its count of fresh positions, and puts the
// block's own after it. Group x is the sequence and head; a thread copies one pack of both arrays.

constexpr uint PACKS = DIM / 8;  // In one position.
constexpr uint SLOTS = WINDOW + BLOCK;
using Pack = qn_pack<T, 8>;

const size_t head = threadgroup_position_in_grid.x;
const uint place = threadgroup_position_in_grid.y * 256 + thread_position_in_threadgroup.x;
if (place >= SLOTS * PACKS) {
  return;
}

const size_t batch = head / HKV;
const size_t key_head = head + batch * HKV;  // Where the value heads follow the key heads.
const uint moved = place + uint(counts[batch]) * PACKS;
Pack key;
Pack value;
if (place >= WINDOW * PACKS) {
  const auto from = reinterpret_cast<const device Pack*>(block) + (place - WINDOW * PACKS);
  key = from[key_head * BLOCK * PACKS];
  value = from[(key_head + HKV) * BLOCK * PACKS];
} else if (moved >= WINDOW * PACKS) {
  const size_t stride = size_t(fresh_shape[2]) * PACKS;
  const auto from = reinterpret_cast<const device Pack*>(fresh) + (moved - WINDOW * PACKS);
  key = from[key_head * stride];
  value = from[(key_head + HKV) * stride];
} else {
  key = reinterpret_cast<const device Pack*>(old_keys)[head * SLOTS * PACKS + moved];
  value = reinterpret_cast<const device Pack*>(old_values)[head * SLOTS * PACKS + moved];
}
reinterpret_cast<device Pack*>(keys)[head * SLOTS * PACKS + place] = key;
reinterpret_cast<device Pack*>(values)[head * SLOTS * PACKS + place] = value;
