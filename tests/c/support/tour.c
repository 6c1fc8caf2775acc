#include "support/tour.h"

#include <stdio.h>
#include <string.h>

#include "support/check.h"

enum { MOST_KERNELS = 512, MOST_LABELS = 128 };

typedef struct stop {
  char name[64];
  CUkernel kernel;
  CUfunction function;
  bool is_rehearsed, has_run;
  int visits[MOST_LABELS];
} stop;

static struct {
  covey_driver real;
  stop stops[MOST_KERNELS];
  const char *labels[MOST_LABELS];
  int count, visits;
  bool is_rehearsing;
} tour;

static CUresult note_name(CUkernel *kernel, CUlibrary library, const char *name) {
  const CUresult result = tour.real.cuLibraryGetKernel(kernel, library, name);
  for (const stop *s = tour.stops; s < tour.stops + tour.count; s++)
    if (strcmp(s->name, name) == 0) return result;
  if (tour.count == MOST_KERNELS) give_up("the tour has too many kernels");
  stop *added = &tour.stops[tour.count++];
  snprintf(added->name, sizeof added->name, "%s", name);
  added->kernel = *kernel;
  return result;
}

static CUresult note_function(CUfunction *function, CUkernel kernel) {
  const CUresult result = tour.real.cuKernelGetFunction(function, kernel);
  for (stop *s = tour.stops; s < tour.stops + tour.count; s++)
    if (s->kernel == kernel) s->function = *function;
  return result;
}

static CUresult note_launch(const CUlaunchConfig *config, CUfunction function, void **parameters,
                            void **extra) {
  if (!tour.is_rehearsing) return tour.real.cuLaunchKernelEx(config, function, parameters, extra);
  for (stop *s = tour.stops; s < tour.stops + tour.count; s++)
    s->is_rehearsed |= s->function == function;
  return CUDA_SUCCESS;
}

void tour_open(covey_driver *driver, int visits) {
  tour.real = *driver;
  tour.visits = visits;
  driver->cuLibraryGetKernel = note_name;
  driver->cuKernelGetFunction = note_function;
  driver->cuLaunchKernelEx = note_launch;
}

void tour_rehearse(void) {
  for (stop *s = tour.stops; s < tour.stops + tour.count; s++) s->is_rehearsed = false;
  tour.is_rehearsing = true;
}

static int place_of(const char *label) {
  int place = 0;
  while (tour.labels[place] && strcmp(tour.labels[place], label) != 0)
    if (++place == MOST_LABELS) give_up("the tour has too many labels");
  tour.labels[place] = label;
  return place;
}

bool tour_is_new(const char *label) {
  tour.is_rehearsing = false;
  const int place = place_of(label);
  bool is_new = false;
  for (stop *s = tour.stops; s < tour.stops + tour.count; s++)
    is_new |= s->is_rehearsed && s->visits[place]++ < tour.visits;
  return is_new;
}

void tour_arrive(void) {
  for (stop *s = tour.stops; s < tour.stops + tour.count; s++) {
    if (s->is_rehearsed && !s->has_run) printf("ran %s\n", s->name);
    s->has_run |= s->is_rehearsed;
  }
}

void tour_forget_visits(void) {
  for (stop *s = tour.stops; s < tour.stops + tour.count; s++)
    memset(s->visits, 0, sizeof s->visits);
}

const char *tour_kernel(int index, bool *has_run) {
  if (index >= tour.count) return NULL;
  *has_run = tour.stops[index].has_run;
  return tour.stops[index].name;
}
