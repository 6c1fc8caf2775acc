/* Calls a CBLAS with 64-bit integers once for each product, so that no Python runs in between. */
#include <stdint.h>

enum { ROW_MAJOR = 101, NO_TRANSPOSE = 111 };

/* Contiguous and row-major. blas.py writes it as six 64-bit words. */
typedef struct product {
  int64_t m, n, k;
  const void *a, *b;
  void *d;
} product;

typedef void sgemm(int order, int transpose_a, int transpose_b, int64_t m, int64_t n, int64_t k,
                   float alpha, const void *a, int64_t a_pitch, const void *b, int64_t b_pitch,
                   float beta, void *d, int64_t d_pitch);
typedef void dgemm(int order, int transpose_a, int transpose_b, int64_t m, int64_t n, int64_t k,
                   double alpha, const void *a, int64_t a_pitch, const void *b, int64_t b_pitch,
                   double beta, void *d, int64_t d_pitch);

void loop_sgemm(sgemm *gemm, const product *products, int64_t count);
void loop_dgemm(dgemm *gemm, const product *products, int64_t count);

void loop_sgemm(sgemm *gemm, const product *products, int64_t count) {
  for (const product *p = products; p < products + count; p++)
    gemm(ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, p->m, p->n, p->k, 1, p->a, p->k, p->b, p->n, 0,
         p->d, p->n);
}

void loop_dgemm(dgemm *gemm, const product *products, int64_t count) {
  for (const product *p = products; p < products + count; p++)
    gemm(ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, p->m, p->n, p->k, 1, p->a, p->k, p->b, p->n, 0,
         p->d, p->n);
}
