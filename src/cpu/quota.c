#include "cpu/quota.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/inline.h"

enum { LONGEST_PATH = 4096 };

/* A file's first two numbers. One that is missing, or is a word such as "max", reads as 0. */
static void read_numbers(const char *folder, const char *name, int64_t numbers[2]) {
  char path[LONGEST_PATH], text[64] = "", *rest = NULL;
  const bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
  FILE *file = fits ? fopen(path, "re") : NULL;
  if (file) {
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
  }
  numbers[0] = strtoll(text, &rest, 10);
  numbers[1] = strtoll(rest, NULL, 10);
}

static int64_t processors_for(int64_t runtime, int64_t period) {
  return runtime > 0 && period > 0 ? (runtime - 1) / period + 1 : INT64_MAX;
}

static int64_t quota_of_v2_group(const char *folder) {
  int64_t limit[2];
  read_numbers(folder, "cpu.max", limit);
  return processors_for(limit[0], limit[1]);
}

static int64_t quota_of_v1_group(const char *folder) {
  int64_t runtime[2], period[2];
  read_numbers(folder, "cpu.cfs_quota_us", runtime);
  read_numbers(folder, "cpu.cfs_period_us", period);
  return processors_for(runtime[0], period[0]);
}

/* Every ancestor's limit holds too. A container may have only its own group mounted, as the root,
 * and that is then the one folder of the path that exists. */
static int64_t least_on_path(const char *mounts, bool is_v2, const char *group) {
  char folder[LONGEST_PATH];
  const int length = snprintf(folder, sizeof folder, "%s%s%s", mounts, is_v2 ? "" : "/cpu", group);
  if (length >= (int)sizeof folder) return INT64_MAX;
  const size_t root = (size_t)length - strlen(group);
  for (int64_t least = INT64_MAX;;) {
    least = covey_min(least, is_v2 ? quota_of_v2_group(folder) : quota_of_v1_group(folder));
    char *last = strrchr(folder + root, '/');
    if (!last) return least;
    *last = 0;
  }
}

static bool lists_cpu(const char *controllers) {
  for (const char *at = controllers; (at = strstr(at, "cpu")); ++at) {
    if ((at == controllers || at[-1] == ',') && (at[3] == ',' || at[3] == 0)) return true;
  }
  return false;
}

int64_t covey_cpu_quota(const char *memberships, const char *mounts) {
  FILE *file = fopen(memberships, "re");
  if (!file) return INT64_MAX;
  int64_t least = INT64_MAX;
  /* Each line is "number:controllers:group", and version 2's names no controller. */
  for (char line[LONGEST_PATH]; fgets(line, sizeof line, file);) {
    char *end = strchr(line, '\n');
    if (end) *end = 0;
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
    if (!group) continue;
    *group++ = 0;
    const bool is_v2 = *controllers == 0;
    if (is_v2 || lists_cpu(controllers))
      least = covey_min(least, least_on_path(mounts, is_v2, group));
  }
  fclose(file);
  return least;
}
