/* How the general kernel keeps an operand in shared memory.
 *
 * One step's part of an operand is a row of square panels. A panel keeps the operand's major: its
 * lines are pieces of the operand's lines. Being square, it looks the same in both majors. Lines
 * are not padded, which would halve cp.async's speed; instead their 16-byte chunks swap places. */
#pragma once

#include "kernels/common/ptx.cuh"

template <class Element, int BYTES_OF_LINE>
struct Panel {
  static constexpr int LINE_BYTES = BYTES_OF_LINE;
  static constexpr int SIZE = sizeof(Element);
  static constexpr int SIDE = LINE_BYTES / SIZE;
  static constexpr int BYTES = SIDE * LINE_BYTES;
  static constexpr int CHUNKS = LINE_BYTES / 16;

  /* Eight lines spread a chunk over all banks. For 16-bit elements this is wgmma's swizzle. Wider
   * ones are also read as two chunks of four lines, so their lines move chunks by two first. */
  static DEVICE constexpr uint32_t swizzle(uint32_t line) {
    if (CHUNKS == 4) return line / 2 % 4;
    return SIZE == 2 ? line % 8 : line % 4 * 2 + line / 4 % 2;
  }

  static DEVICE constexpr uint32_t offset(uint32_t line, uint32_t byte) {
    return line * LINE_BYTES + (byte ^ (16 * swizzle(line)));
  }

  /* Of the element at `side` along M or N and at `k`, from the operand's first panel. */
  static DEVICE constexpr uint32_t offset(bool k_major, uint32_t side, uint32_t k) {
    return side / SIDE * BYTES +
           offset(k_major ? side % SIDE : k, SIZE * (k_major ? k : side % SIDE));
  }

  /* Moves an element's address on by constants that share no bit with its own side and k. The
   * layout is linear in those bits, so this takes one XOR, and the rest fits the instruction. */
  template <bool K_MAJOR>
  static DEVICE uint32_t moved(uint32_t address, int side, int k) {
    const uint32_t by = offset(K_MAJOR, side, k);
    return (address ^ (by % LINE_BYTES)) + by / LINE_BYTES * LINE_BYTES;
  }
};
