/* The private packed record of a product. Shared by host and device.
 *
 * Kernel parameters hold 32 KB, so a record's size decides how many problems one launch takes.
 * Most need 64 bytes. Optional parts follow: covey_addends, covey_large_fields, then covey_split.
 */
#ifndef COVEY_GEMM_RECORD_H
#define COVEY_GEMM_RECORD_H

#include "gemm/product.h"
#include "gemm/split_k.h"

typedef struct covey_record {
  uint32_t job_end; /* One past this product's last job in the launch. */
  uint32_t tag;     /* The shape, the flags below, and the record's place in the table. */
  int32_t m, n, k;
  int32_t a_pitch, b_pitch, d_pitch;
  const void *a, *b;
  void *d;
  double alpha;
} covey_record;

/* Replaces the 32-bit fields when one overflows or a matrix has no unit stride. */
typedef struct covey_large_fields {
  int64_t m, n, k;
  int64_t a_pitch, a_step, b_pitch, b_step, d_pitch, d_step;
} covey_large_fields;

static_assert(sizeof(covey_record) == 64, "500 plain records must fit one launch");
static_assert(sizeof(covey_addends) == 56, "256 records with addends must fit one launch");
static_assert(sizeof(covey_large_fields) == 72, "64 sm90 records of any kind must fit one launch");

enum {
  COVEY_TAG_SHAPE = 0x0F,
  COVEY_TAG_A_K_MAJOR = 0x10,
  COVEY_TAG_B_K_MAJOR = 0x20,
  COVEY_TAG_ADDENDS = 0x40,
  COVEY_TAG_LARGE = 0x80,
  COVEY_TAG_SPLIT = 0x100,
  COVEY_TAG_PLACE_SHIFT = 9,
  COVEY_LONGEST_RECORD = sizeof(covey_record) + sizeof(covey_addends) + sizeof(covey_large_fields) +
                         sizeof(covey_split)
};

static_assert(COVEY_SHAPE_COUNT - 1 <= COVEY_TAG_SHAPE, "a tag holds any shape");

COVEY_INLINE covey_shape covey_record_shape(const covey_record *record) {
  return (covey_shape)(record->tag & COVEY_TAG_SHAPE);
}

COVEY_INLINE uint32_t covey_large_fields_at(uint32_t tag) {
  return sizeof(covey_record) + (tag & COVEY_TAG_ADDENDS ? sizeof(covey_addends) : 0);
}

COVEY_INLINE uint32_t covey_split_at(uint32_t tag) {
  return covey_large_fields_at(tag) + (tag & COVEY_TAG_LARGE ? sizeof(covey_large_fields) : 0);
}

COVEY_INLINE uint32_t covey_record_size(uint32_t tag) {
  return covey_split_at(tag) + (tag & COVEY_TAG_SPLIT ? sizeof(covey_split) : 0);
}

COVEY_INLINE covey_split covey_split_of(const covey_record *record) {
  const covey_split none = {1, 0};
  if (!(record->tag & COVEY_TAG_SPLIT)) return none;
  return *(const covey_split *)((const char *)record + covey_split_at(record->tag));
}

/* For a packed record that has room after it. */
COVEY_INLINE void covey_split_record(covey_record *record, covey_split split) {
  record->tag |= COVEY_TAG_SPLIT;
  *(covey_split *)((char *)record + covey_split_at(record->tag)) = split;
}

COVEY_INLINE const covey_record *covey_next_record(const covey_record *record) {
  return (const covey_record *)((const char *)record + covey_record_size(record->tag));
}

/* Sizes keep a spare bit, so that a tile's overhang fits 32 bits too. */
COVEY_INLINE bool covey_needs_large_fields(const covey_product *p) {
  const uint64_t bias = UINT64_C(1) << 31; /* Maps int32_t's range onto uint32_t's. */
  const uint64_t fields = (uint64_t)(p->m | p->n | p->k) << 2 | ((uint64_t)p->a.pitch + bias) |
                          ((uint64_t)p->b.pitch + bias) | ((uint64_t)p->d.row_stride + bias);
  return fields > UINT32_MAX || p->a.step != 1 || p->b.step != 1 || p->d.col_stride != 1;
}

COVEY_INLINE uint32_t covey_major_flags(const covey_product *p) {
  return (p->a.k_major ? COVEY_TAG_A_K_MAJOR : 0) | (p->b.k_major ? COVEY_TAG_B_K_MAJOR : 0);
}

/* The flags of a tag. A usual product has only its majors'. */
COVEY_INLINE uint32_t covey_flags_of(const covey_product *p) {
  return covey_major_flags(p) |
         (p->addends.c.data || p->addends.bias.data ? COVEY_TAG_ADDENDS : 0) |
         (covey_needs_large_fields(p) ? COVEY_TAG_LARGE : 0);
}

COVEY_INLINE void covey_place_record(covey_record *record, covey_shape shape, uint32_t place,
                                     uint32_t job_end) {
  record->tag |= (uint32_t)shape | place << COVEY_TAG_PLACE_SHIFT;
  record->job_end = job_end;
}

/* Writes covey_record_size(tag) bytes, given the product's flags. covey_place_record does the rest.
 */
COVEY_INLINE void covey_pack_record(covey_record *record, const covey_product *p, uint32_t tag) {
  record->tag = tag;
  record->m = (int32_t)p->m;
  record->n = (int32_t)p->n;
  record->k = (int32_t)p->k;
  record->a_pitch = (int32_t)p->a.pitch;
  record->b_pitch = (int32_t)p->b.pitch;
  record->d_pitch = (int32_t)p->d.row_stride;
  record->a = p->a.data;
  record->b = p->b.data;
  record->d = p->d.data;
  record->alpha = p->alpha;
  if (tag & COVEY_TAG_ADDENDS) *(covey_addends *)(record + 1) = p->addends;
  if (tag & COVEY_TAG_LARGE) {
    const covey_large_fields large = {p->m,           p->n,       p->k,      p->a.pitch,
                                      p->a.step,      p->b.pitch, p->b.step, p->d.row_stride,
                                      p->d.col_stride};
    *(covey_large_fields *)((char *)record + covey_large_fields_at(tag)) = large;
  }
}

/* A kernel passes its shape as a constant, which removes the large fields where there are none. */
COVEY_INLINE covey_product covey_unpack_as(const covey_record *record, covey_shape shape) {
  const uint32_t tag = record->tag;
  covey_large_fields fields = {
      record->m, record->n, record->k, record->a_pitch, 1, record->b_pitch, 1, record->d_pitch, 1};
  if ((covey_is_sm90(shape) || shape == COVEY_GENERIC_STRIDED) && tag & COVEY_TAG_LARGE) {
    fields = *(const covey_large_fields *)((const char *)record + covey_large_fields_at(tag));
  }
  covey_product product = {
      fields.m,
      fields.n,
      fields.k,
      {record->a, fields.a_pitch, fields.a_step, (tag & COVEY_TAG_A_K_MAJOR) != 0},
      {record->b, fields.b_pitch, fields.b_step, (tag & COVEY_TAG_B_K_MAJOR) != 0},
      {record->d, fields.d_pitch, fields.d_step},
      record->alpha,
      {{NULL, 0, 1}, {NULL, 0, 1}, 0}};
  if (tag & COVEY_TAG_ADDENDS) product.addends = *(const covey_addends *)(record + 1);
  return product;
}

COVEY_INLINE covey_product covey_unpack_record(const covey_record *record) {
  return covey_unpack_as(record, covey_record_shape(record));
}

#endif
