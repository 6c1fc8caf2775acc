/* The fake driver's streams, events and graphs. A copy reads its source, and a kernel its tables,
 * only when their turn comes: memory that is reused too early shows as wrong tables. */
#include <stdlib.h>
#include <string.h>

#include "gemm/preparation.h"
#include "support/check.h"
#include "support/without_gpu/fake_calls.h"

enum { MOST_QUEUED_BYTES = 64 << 10 };

typedef struct event {
  uint64_t recorded, reached;
} event;

typedef struct fake_work {
  enum { COPY, LAUNCH, RECORD, WAIT } kind;
  void *to;
  const void *from;
  size_t bytes;
  bool owns_source;
  event *event;
  uint64_t record; /* Which of the event's records. */
  fake_launch launch;
} work;

typedef struct fake_holder {
  CUhostFn destroy;
  void *argument;
} holder;

static fake_queue *queue_of(CUstream stream) {
  return stream ? (fake_queue *)stream : &fake.streams[0];
}

CUstream fake_stream(int index) { return (CUstream)&fake.streams[index]; }

/* A resident kernel counts its blocks from zero, and the last one tells the host. */
static void run_kernel(const fake_launch *launch) {
  if (fake.on_launch) fake.on_launch(launch);
  const covey_resident *resident = launch->parameters;
  if (!launch->kernel->resident || !resident->readers) return;
  if (CHECK(fake_room_at(resident->readers, FAKE_DEVICE) && *resident->readers == 0 &&
            fake_room_at(resident->launches, FAKE_DEVICE) &&
            fake_room_at(resident->finished, FAKE_PINNED))) {
    uint64_t count = ++*resident->launches;
    resident->finished[count % COVEY_FINISHED_SLOTS] = count;
  }
}

static bool perform(const work *w) {
  switch (w->kind) {
  case COPY: memcpy(w->to, w->from, w->bytes); break;
  case LAUNCH: run_kernel(&w->launch); break;
  case RECORD: w->event->reached = w->record; break;
  case WAIT: return w->event->reached >= w->record;
  }
  return true;
}

static void advance(void) {
  for (bool moved = true; moved;) {
    moved = false;
    for (fake_queue *q = fake.streams; q < fake.streams + FAKE_STREAMS; q++) {
      for (; !q->held && q->done < q->count && perform(&q->work[q->done]); moved = true) {
        const work *w = &q->work[q->done++];
        if (w->kind == LAUNCH) free((void *)w->launch.parameters);
        if (w->owns_source) free((void *)w->from);
      }
      if (q->done == q->count) q->done = q->count = 0;
    }
  }
}

static void enqueue(CUstream stream, work w) {
  fake_queue *q = queue_of(stream);
  if (q->capture) q = q->capture;
  if (!q->work) q->work = fake_allocate(FAKE_MOST_WORK * sizeof w, FAKE_HANDLE);
  if (q->count == FAKE_MOST_WORK) give_up("a queue of the fake driver is full");
  if (w.kind == LAUNCH) {
    size_t bytes = (size_t)w.launch.kernel->parameter_bytes;
    w.launch.parameters = memcpy(must_allocate(bytes, 1), w.launch.parameters, bytes);
  }
  q->work[q->count++] = w;
  advance();
}

void fake_hold(CUstream stream, bool held) {
  queue_of(stream)->held = held;
  advance();
}

void fake_queue_launch(fake_launch launch) {
  launch.captured = queue_of(launch.stream)->capture != NULL;
  enqueue(launch.stream, (work){LAUNCH, .launch = launch});
}

CUresult fake_cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  MAY_FAIL();
  fake_require_context();
  /* A short copy reads pageable memory at once. A longer one would wait for the stream. */
  const bool is_pinned = fake_room_at(from, FAKE_PINNED) >= bytes;
  if (fake_room_at(covey_pointer_of(to), FAKE_DEVICE) < bytes ||
      (!is_pinned && (bytes > MOST_QUEUED_BYTES || queue_of(stream)->capture)))
    give_up("a copy of %zu bytes is not from pinned memory to the device's", bytes);
  fake.copies++;
  if (!is_pinned) from = memcpy(must_allocate(bytes, 1), from, bytes);
  enqueue(stream, (work){COPY, covey_pointer_of(to), from, bytes, .owns_source = !is_pinned});
  return CUDA_SUCCESS;
}

CUresult fake_cuEventCreate(CUevent *made, unsigned flags) {
  MAY_FAIL();
  fake_require_context();
  CHECK(flags & CU_EVENT_DISABLE_TIMING);
  fake.allocations++;
  fake.events++;
  *made = fake_allocate(sizeof(event), FAKE_HANDLE);
  return CUDA_SUCCESS;
}

CUresult fake_cuEventDestroy(CUevent handle) {
  CHECK(handle && fake.events-- > 0);
  return CUDA_SUCCESS;
}

CUresult fake_cuEventRecord(CUevent handle, CUstream stream) {
  MAY_FAIL();
  CHECK_THAT(!queue_of(stream)->capture, "an event recorded in a capture cannot be queried");
  event *e = (event *)handle;
  enqueue(stream, (work){RECORD, .event = e, .record = ++e->recorded});
  return CUDA_SUCCESS;
}

CUresult fake_cuEventQuery(CUevent handle) {
  fake_require_relaxed_mode();
  fake.queries++;
  const event *e = (event *)handle;
  return e->reached == e->recorded ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult fake_cuStreamGetId(CUstream stream, unsigned long long *id) {
  MAY_FAIL();
  fake_require_context();
  *id = (unsigned long long)(queue_of(stream) - fake.streams);
  return CUDA_SUCCESS;
}

CUresult fake_cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned flags) {
  MAY_FAIL();
  CHECK(flags == (queue_of(stream)->capture ? CU_EVENT_WAIT_EXTERNAL : CU_EVENT_WAIT_DEFAULT));
  fake.waits++;
  event *e = (event *)handle;
  enqueue(stream, (work){WAIT, .event = e, .record = e->recorded});
  return CUDA_SUCCESS;
}

CUresult fake_cuStreamSynchronize(CUstream stream) {
  MAY_FAIL();
  CHECK(!queue_of(stream)->capture);
  fake.synchronisations++;
  fake_hold(stream, false);
  return CUDA_SUCCESS;
}

CUresult fake_cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                     CUgraph *graph, const CUgraphNode **dependencies,
                                     const CUgraphEdgeData **edges, size_t *dependency_count) {
  MAY_FAIL();
  fake_require_context();
  CHECK(!id && !dependencies && !edges && !dependency_count);
  fake_queue *capture = queue_of(stream)->capture;
  *status = !capture               ? CU_STREAM_CAPTURE_STATUS_NONE
            : capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                   : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (*status == CU_STREAM_CAPTURE_STATUS_ACTIVE) *graph = (CUgraph)capture;
  return CUDA_SUCCESS;
}

CUresult fake_cuUserObjectCreate(CUuserObject *object, void *argument, CUhostFn destroy,
                                 unsigned references, unsigned flags) {
  MAY_FAIL();
  CHECK(references == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  holder *made = fake_allocate(sizeof *made, FAKE_HANDLE);
  *made = (holder){destroy, argument};
  *object = (CUuserObject)made;
  fake.user_objects++;
  return CUDA_SUCCESS;
}

CUresult fake_cuUserObjectRelease(CUuserObject object, unsigned count) {
  const holder *released = (holder *)object;
  int calls = fake.calls + fake.queries;
  released->destroy(released->argument);
  CHECK_THAT(count == 1 && calls == fake.calls + fake.queries, "a destructor called the driver");
  fake.user_objects--;
  return CUDA_SUCCESS;
}

CUresult fake_cuGraphRetainUserObject(CUgraph handle, CUuserObject object, unsigned count,
                                      unsigned flags) {
  MAY_FAIL();
  fake_queue *graph = (fake_queue *)handle;
  if (graph->object_count == FAKE_MOST_OBJECTS) give_up("a fake graph holds too many objects");
  CHECK(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE);
  graph->objects[graph->object_count++] = object;
  return CUDA_SUCCESS;
}

fake_queue *fake_begin_capture(CUstream stream) {
  return queue_of(stream)->capture = fake_allocate(sizeof(fake_queue), FAKE_HANDLE);
}

void fake_end_capture(CUstream stream) { queue_of(stream)->capture = NULL; }

void fake_replay(const fake_queue *graph, CUstream stream) {
  for (int i = 0; i < graph->count; i++) {
    work w = graph->work[i];
    w.launch.stream = stream;
    if (w.kind == WAIT) w.record = w.event->recorded; /* A node waits for the latest record. */
    enqueue(stream, w);
  }
}

void fake_destroy_graph(fake_queue *graph) {
  for (int i = 0; i < graph->count; i++)
    if (graph->work[i].kind == LAUNCH) free((void *)graph->work[i].launch.parameters);
  while (graph->object_count) fake_cuUserObjectRelease(graph->objects[--graph->object_count], 1);
}
