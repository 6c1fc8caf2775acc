/* Brings 16-bit operands of any layout into shared memory, as square panels that ldmatrix can read.
 *
 * A panel keeps the operand's major: its lines are the operand's lines. A thread owns one 16-byte
 * chunk in each of four lines, and a line's chunks all belong to one warp.
 *
 * cp.async needs aligned chunks. A misaligned line is therefore copied from the 16-byte boundary
 * before its start, spills into its padding, and is shifted into place once it has landed. The
 * bytes before its start are dropped, and lie in the same page; no byte past its end is read. */
#pragma once

#include "kernels/ptx.cuh"
#include "kernels/tile.cuh"

/* An operand's part of a tile is PANELS panels, each SIDE along its own side and along K. */
template <int SIDE, int PANELS, class Threads>
struct PanelLoader {
  static constexpr int LINE_BYTES = 2 * SIDE + 16; /* The padding also staggers the banks. */
  static constexpr int PANEL_BYTES = SIDE * LINE_BYTES;
  static constexpr int CHUNKS = SIDE / 8;
  static constexpr int PASS_LINES = Threads::THREADS / CHUNKS;
  static constexpr int PASSES = SIDE / PASS_LINES;
  static_assert(PASS_LINES % 8 == 0, "all of a thread's lines must be misaligned alike");
  static_assert(PASSES <= CHUNKS, "a line's threads also fetch one spilled chunk for each pass");

  const char *next;    /* This thread's first chunk of the next step. */
  int64_t pitch, step; /* In bytes. */
  int length;          /* Along the operand's own side. */
  int shift;           /* Bytes from a copied chunk's start to its first wanted element. */
  bool k_major, misaligned;

  static DEVICE int chunk() { return Threads::thread() % CHUNKS; }
  static DEVICE int line() { return Threads::thread() / CHUNKS; }
  static DEVICE char *own_chunk(char *panels) {
    return panels + (line() * LINE_BYTES + chunk() * 16);
  }

  DEVICE PanelLoader(const covey_operand &operand, int64_t first, int side_length)
      : pitch(operand.pitch * 2), step(operand.step * 2), length(side_length),
        k_major(operand.k_major) {
    const char *origin = static_cast<const char *>(operand.data) + first * (k_major ? pitch : step);
    next = origin + line() * pitch + step * 8 * chunk();
    misaligned = step == 2 && (reinterpret_cast<uintptr_t>(origin) | pitch) % 16 != 0;
    shift = misaligned ? static_cast<int>(reinterpret_cast<uintptr_t>(next) % 16) : 0;
    next -= shift;
  }

  /* Starts loading the next `depth` of K. Zeros fill the rest of the panels. */
  DEVICE void load(char *panels, int depth) {
    const int64_t panel_stride = (k_major ? pitch : step) * SIDE;
    const auto each_panel = [&](auto load_panel) {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const int side = length - panel * SIDE;
        load_panel(own_chunk(panels) + panel * PANEL_BYTES, next + panel_stride * panel,
                   (k_major ? side : depth) - line(), k_major ? depth : min(side, SIDE));
      }
    };
    if (__builtin_expect(step != 2, false)) {
      each_panel([&](auto... where) { gather(where...); });
    } else if (misaligned || (k_major ? depth : length) % 8 != 0) {
      each_panel([&](auto... where) { copy_bytes(where...); });
    } else {
      each_panel([&](auto... where) { copy_chunks(where...); });
    }
    next += (k_major ? step : pitch) * SIDE;
  }

  /* Once this thread's copies have landed, and before the team's barrier. */
  DEVICE void settle(char *panels) const {
    if (!misaligned) return;
    __syncwarp(); /* Each chunk needs its neighbour, which another lane copied. */
#pragma unroll 2
    for (int pass = 0; pass < PANELS * PASSES; ++pass) {
      auto *chunks = reinterpret_cast<uint4 *>(own_chunk(panels) + pass * PASS_LINES * LINE_BYTES);
      const uint4 shifted = shift_down(chunks[0], chunks[1]);
      __syncwarp(); /* The neighbour has read what is now overwritten. */
      chunks[0] = shifted;
    }
  }

private:
  /* In all three, `lines` counts the valid lines from this thread's first on. */
  DEVICE void copy_chunks(char *to, const char *from, int lines, int line_length) const {
    if (8 * chunk() >= line_length) lines = 0;
#pragma unroll
    for (int down = 0; down < SIDE; down += PASS_LINES, from += PASS_LINES * pitch) {
      copy_async_if(down < lines, shared_address(to + down * LINE_BYTES), from);
    }
  }

  DEVICE void copy_bytes(char *to, const char *from, int lines, int line_length) const {
    const int wanted = shift + 2 * line_length;
    if (misaligned && chunk() < PASSES) {
      const int down = chunk() * PASS_LINES, across = 16 * (CHUNKS - chunk());
      copy_async<16>(shared_address(to + down * LINE_BYTES + across), from + down * pitch + across,
                     down < lines ? max(wanted - 16 * CHUNKS, 0) : 0);
    }
    const int valid = max(min(wanted - 16 * chunk(), 16), 0);
#pragma unroll
    for (int down = 0; down < SIDE; down += PASS_LINES, from += PASS_LINES * pitch) {
      copy_async<16>(shared_address(to + down * LINE_BYTES), from, down < lines ? valid : 0);
    }
  }

  /* For an operand with no unit stride. */
  DEVICE void gather(char *to, const char *from, int lines, int line_length) const {
#pragma unroll 1
    for (int down = 0; down < SIDE; down += PASS_LINES) {
      const int valid = down < lines ? line_length - 8 * chunk() : 0;
      const char *source = from + down * pitch;
      uint32_t words[4] = {};
#pragma unroll
      for (int at = 0; at < 8; ++at, source += step) {
        const auto *element = in_global_memory(reinterpret_cast<const uint16_t *>(source));
        if (at < valid) words[at / 2] |= static_cast<uint32_t>(*element) << (at % 2 * 16);
      }
      *reinterpret_cast<uint4 *>(to + down * LINE_BYTES) = {words[0], words[1], words[2], words[3]};
    }
  }

  /* The 16 bytes that start `shift` bytes into `low`. */
  DEVICE uint4 shift_down(uint4 low, uint4 high) const {
    uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int at = 0; at < 6; ++at) words[at] = shift & 8 ? words[at + 2] : words[at];
#pragma unroll
    for (int at = 0; at < 5; ++at) words[at] = shift & 4 ? words[at + 1] : words[at];
#pragma unroll
    for (int at = 0; at < 4; ++at) words[at] = __funnelshift_r(words[at], words[at + 1], 8 * shift);
    return {words[0], words[1], words[2], words[3]};
  }
};
