/* The size of covey's own pool: under an affinity mask, and under control groups in a mock tree. */
#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cpu/quota.h"
#include "support/check.h"
#include "support/rng.h"

typedef struct mock_file {
  const char *path, *text;
} mock_file;

typedef struct quota_case {
  const char *name, *memberships;
  int64_t processors;
  mock_file files[4];
} quota_case;

static const quota_case cases[] = {
    {"no files", "0::/\n", INT64_MAX, {{0}}},
    {"no limit", "0::/\n", INT64_MAX, {{"cpu.max", "max 100000\n"}}},
    {"a container's root", "0::/\n", 3, {{"cpu.max", "300000 100000\n"}}},
    {"a fraction", "0::/\n", 3, {{"cpu.max", "100001 50000\n"}}},
    {"under one", "0::/\n", 1, {{"cpu.max", "1000 100000\n"}}},
    {"a tighter parent",
     "0::/a/b:c\n",
     2,
     {{"a/cpu.max", "200 100\n"}, {"a/b:c/cpu.max", "500 100\n"}}},
    {"a tighter child",
     "0::/a/b:c\n",
     4,
     {{"a/cpu.max", "900 100\n"}, {"a/b:c/cpu.max", "400 100\n"}}},
    {"a sibling", "0::/a\n", INT64_MAX, {{"b/cpu.max", "200 100\n"}}},
    {"version 1",
     "5:memory:/m\n4:cpuacct,cpu:/a\n0::/\n",
     6,
     {{"cpu/a/cpu.cfs_quota_us", "600\n"},
      {"cpu/a/cpu.cfs_period_us", "100\n"},
      {"cpu/cpu.cfs_quota_us", "-1\n"},
      {"cpu/cpu.cfs_period_us", "100\n"}}},
    {"version 1, mounted at the group",
     "4:cpu,cpuacct:/pods/a\n",
     7,
     {{"cpu/cpu.cfs_quota_us", "700\n"}, {"cpu/cpu.cfs_period_us", "100\n"}}},
    {"other controllers",
     "3:cpuset:/a\n2:cpuacct:/a\n",
     INT64_MAX,
     {{"cpu/a/cpu.cfs_quota_us", "600\n"}, {"cpu/a/cpu.cfs_period_us", "100\n"}}},
    {"malformed", "\nwords\n1:cpu\n0::/", INT64_MAX, {{"cpu.max", "200 0"}}},
};

static void put_file(const char *folder, mock_file file) {
  char path[256];
  snprintf(path, sizeof path, "%s/%s", folder, file.path);
  for (char *slash = path + strlen(folder) + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
    *slash = 0;
    mkdir(path, S_IRWXU);
  }
  FILE *stream = fopen(path, "w");
  if (!stream) give_up("cannot write %s", path);
  fputs(file.text, stream);
  fclose(stream);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)status, (void)kind, (void)place;
  return remove(path);
}

static void test_quota(const quota_case *c) {
  char folder[] = P_tmpdir "/covey-XXXXXX", memberships[64];
  if (!mkdtemp(folder)) give_up("cannot make a folder");
  snprintf(memberships, sizeof memberships, "%s/memberships", folder);
  CHECK(covey_cpu_quota(memberships, folder) == INT64_MAX);
  put_file(folder, (mock_file){"memberships", c->memberships});
  for (int at = 0; at < COUNT_OF(c->files) && c->files[at].path; at++)
    put_file(folder, c->files[at]);
  const int64_t processors = covey_cpu_quota(memberships, folder);
  CHECK_THAT(processors == c->processors, "%s: %lld", c->name, (long long)processors);
  nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void test_affinity(void) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  if (sched_setaffinity(0, sizeof one, &one) != 0) give_up("cannot set the affinity");
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  CHECK(strstr(covey_context_description(context), ", 1 thread"));
  covey_context_destroy(context);
}

int main(void) {
  for (int64_t at = 0; at < COUNT_OF(cases); at++) test_quota(&cases[at]);
  test_affinity();
  return check_summary();
}
