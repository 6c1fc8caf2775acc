#include "support/without_gpu/lender.h"

#include "support/check.h"
#include "support/without_gpu/fake_driver.h"

lender_state lender;

static void *lend(void *user, size_t bytes, covey_stream stream) {
  CHECK(user == &lender && stream == lender.stream && !lender.nested);
  if (lender.refuses || (lender.lent && lender.refuses_nested)) return NULL;
  lender.loans++;
  lender.bytes = bytes + (lender.lent ? lender.bytes : 0);
  return *(lender.lent ? &lender.nested : &lender.lent) = fake_allocate(bytes, FAKE_DEVICE);
}

static void take_back(void *user, void *memory, covey_stream stream) {
  void **latest = lender.nested ? &lender.nested : &lender.lent;
  CHECK(user == &lender && stream == lender.stream && memory && memory == *latest);
  *latest = NULL;
  lender.launches_at_release = fake.launches;
}

covey_allocator lender_for(covey_stream stream) {
  lender.stream = stream;
  return (covey_allocator){lend, take_back, &lender};
}

static void *lend_on_paper(void *user, size_t bytes, covey_stream stream) {
  CHECK(!stream && bytes > 0 && bytes < UINT64_C(1) << 50);
  lender.loans++;
  lender.bytes += bytes;
  return user;
}

static void take_back_on_paper(void *user, void *memory, covey_stream stream) {
  CHECK(!stream && memory == user && lender.loans-- > 0);
}

covey_allocator paper_lender(void) {
  lender = (lender_state){0};
  return (covey_allocator){lend_on_paper, take_back_on_paper, (void *)(UINT64_C(1) << 52)};
}
