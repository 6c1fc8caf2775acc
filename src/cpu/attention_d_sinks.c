/* A sink is a score whose value is 0, so its gradient in a row is -weight * (d_out . out - d_lse).
 * A part is a head, which sums that over its queries in f64. */
#include "cpu/attention_d_scores.h"
#include "cpu/attention_passes.h"
#include "cpu/element.h"

static double gradient_of(const covey_cpu_sequence *s, int32_t head) {
  const double sink = covey_cpu_sink_of(s, head);
  if (sink == -INFINITY) return 0;
  double total = 0, running = 0;
  for (int32_t query = 0; query < s->queries; query += COVEY_CPU_QUERY_ROWS) {
    const covey_cpu_rows rows = {.sequence = s,
                                 .query = query,
                                 .head = head,
                                 .count =
                                     (int32_t)covey_min(COVEY_CPU_QUERY_ROWS, s->queries - query)};
    covey_cpu_row_terms terms[COVEY_CPU_QUERY_ROWS];
    covey_cpu_find_terms(&rows, true, terms);
    for (int row = 0; row < rows.count; ++row) {
      const double exponent = (sink - terms[row].lse) - terms[row].remainder;
      running -= exp(exponent > 0 ? 0 : exponent) * terms[row].baseline;
    }
    covey_cpu_carry_one(&total, &running);
  }
  return total;
}

static double cost_of(const covey_cpu_sequence *s) {
  const covey_attention_problem *p = s->problem;
  if (!covey_has_sinks_gradient(p, s->gradients)) return 0;
  return 200 + (double)s->queries * (double)p->heads * (20 + 0.2 * (double)p->v_dim);
}

static int64_t parts_of(const covey_cpu_sequence *s) { return s->problem->heads; }

static void compute(const covey_cpu_sequence *s, int64_t first_part, int64_t end_part) {
  for (int64_t head = first_part; head < end_part; ++head)
    covey_store_element(s->gradients->d_sinks, head, s->kernels->dtype,
                        gradient_of(s, (int32_t)head));
}

const covey_cpu_pass covey_cpu_d_sinks_pass = {cost_of, parts_of, compute};
