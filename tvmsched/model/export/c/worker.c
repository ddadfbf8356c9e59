/* This file chooses a call's plan, works out its sizes, and gives its table to the native runner. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

/* The runner keeps a launch's tasks in half of a word. */
static const int64_t MOST_TASKS = INT32_MAX;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Worker* idle;
static int sessions;

static void hold(void) { pthread_mutex_lock(&lock); }
static void let_go(void) { pthread_mutex_unlock(&lock); }
/* The helpers don't exist in a forked child, which starts its own. */
static void in_child(void) { idle = NULL, forget_demand(), let_go(); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(hold, let_go, in_child); }

static void destroy(Worker* worker) {
  if (worker->pool) stop_pool(worker->pool);
  release(&worker->arena);
  release(&worker->words);
  free(worker);
}

void count_session(int change) {
  hold();
  Worker* unwanted = (sessions += change) ? NULL : idle;
  if (unwanted) idle = NULL;
  let_go();
  for (Worker* next; unwanted; unwanted = next) next = unwanted->next, destroy(unwanted);
}

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static Worker* create(int threads) {
  Worker* worker = calloc(1, sizeof(Worker));
  if (!worker) return NULL;
  int operands = model.signature.input_count + model.signature.state_count;
  int64_t** arrays[] = {&worker->asked, &worker->given, &worker->values, &worker->sizes,
                        &worker->arguments, &worker->rows, &worker->bases, &worker->checked};
  enum { ARRAYS = sizeof arrays / sizeof *arrays };
  int64_t starts[ARRAYS + 1] = {0};
  for (int i = 0; i < ARRAYS; i++) {
    for (const Plan* x = model.plans; x < model.plans + model.plan_count; x++) {
      int64_t needs[ARRAYS] = {operands * TVMSCHED_MOST_AXES, operands * TVMSCHED_MOST_AXES,
                               x->operation_count, x->size_count, 2 * x->argument_count,
                               POOL_ROW * x->launch_count,
                               FIRST_ARRAY + operands + x->result_count + x->check_count,
                               x->check_count};
      starts[i + 1] = larger(starts[i + 1], starts[i] + needs[i]);
    }
  }
  worker->threads = threads;
  if (!reserve(&worker->words, starts[ARRAYS] * sizeof(int64_t), 0) ||
      !(worker->pool = start_pool(threads)))
    return destroy(worker), NULL;
  for (int i = 0; i < ARRAYS; i++) *arrays[i] = (int64_t*)worker->words.data + starts[i];
  return worker;
}

Worker* borrow_worker(int threads) {
  hold();
  Worker** link = &idle;
  while (*link && (*link)->threads != threads) link = &(*link)->next;
  Worker* worker = *link;
  if (worker) *link = worker->next;
  let_go();
  return worker ? worker : create(threads);
}

void return_worker(Worker* worker) {
  hold();
  worker->next = idle;
  idle = worker;
  let_go();
}

/* Do a plan's first operations, and return whether all the results fit in their words. */
static bool evaluate(const Plan* plan, int count, const int64_t* given, int64_t* values) {
  bool overflows = false;
  for (int i = 0; i < count; i++) {
    Operation x = plan->operations[i];
    if (x.code == OP_CONSTANT || x.code == OP_GIVEN) {
      values[i] = x.code == OP_GIVEN ? given[x.a] : x.a;
      continue;
    }
    int64_t a = values[x.a], b = values[x.b], *result = values + i;
    switch (x.code) {
      case OP_ADD: overflows |= __builtin_add_overflow(a, b, result); break;
      case OP_SUB: overflows |= __builtin_sub_overflow(a, b, result); break;
      case OP_MUL: overflows |= __builtin_mul_overflow(a, b, result); break;
      case OP_FLOORDIV:
        /* A call whose divisor is zero fails one of the plan's conditions. */
        overflows |= a == INT64_MIN;
        *result = b && a != INT64_MIN ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
        break;
      case OP_MIN: *result = a < b ? a : b; break;
      case OP_MAX: *result = larger(a, b); break;
      case OP_GE: *result = a >= b; break;
      case OP_EQ: *result = a == b; break;
      case OP_NE: *result = a != b; break;
    }
  }
  return !overflows;
}

static int unserved(const Worker* worker, tvmsched_error* error) {
  char text[256] = "";
  const int64_t* sizes = worker->asked;
  int operands = model.signature.input_count + model.signature.state_count;
  for (int i = 0, length = 0; i < operands; sizes += spec_of(i++)->rank) {
    int64_t shape[TVMSCHED_MOST_AXES];
    reorder_shape(i, false, shape, sizes);
    for (int axis = 0; axis < spec_of(i)->rank && length < (int)sizeof text; axis++)
      length += snprintf(text + length, sizeof text - length, "%s%" PRId64 "%s",
                         axis ? ", " : " [", shape[axis], axis + 1 == spec_of(i)->rank ? "]" : "");
  }
  return fail(error, TVMSCHED_OUT_OF_BOUNDS,
              "there is no code for the shapes%s: make them agree with each other, or if the "
              "model takes them, call it on them before exporting it", text);
}

int prepare(Worker* worker, int count, tvmsched_error* error) {
  if (worker->plan && !memcmp(worker->given, worker->asked, count * sizeof(int64_t))) return 0;
  worker->plan = NULL;
  int64_t* values = worker->values;
  const Plan *plan = model.plans, *end = plan + model.plan_count;
  while (plan < end && !(evaluate(plan, plan->serves_value + 1, worker->asked, values) &&
                         values[plan->serves_value]))
    plan++;
  if (plan == end) return unserved(worker, error);
  bool fits = evaluate(plan, plan->operation_count, worker->asked, values);
  for (int i = 0; i < plan->size_count; i++) worker->sizes[i] = values[plan->size_values[i]];
  for (int i = 0; i < plan->argument_count; i++) {
    worker->arguments[2 * i] = plan->arguments[i].base;
    worker->arguments[2 * i + 1] = values[plan->arguments[i].offset_value];
  }
  for (int i = 0; i < plan->launch_count; i++) {
    Launch x = plan->launches[i];
    int64_t row[POOL_ROW] = {x.kernel ? (int64_t)x.kernel : x.marker,
                             (int64_t)(worker->arguments + 2 * x.first_argument), VALUES_BASE,
                             x.tasks_value * (x.kernel ? (int64_t)sizeof(int64_t) : 1)};
    memcpy(worker->rows + POOL_ROW * i, row, sizeof row);
    fits &= !x.kernel || values[x.tasks_value] <= MOST_TASKS;
  }
  if (!fits) return fail(error, TVMSCHED_OUT_OF_BOUNDS, "the sizes are too large: use smaller inputs");
  memcpy(worker->given, worker->asked, count * sizeof(int64_t));
  worker->plan = plan;
  return 0;
}

/* Random operators take a count of their runs, and a positive number that differs in each. */
static void draw(const Plan* plan, int64_t* sizes) {
  static atomic_llong draws;
  if (plan->draw_slot >= 0) sizes[plan->draw_slot] = ++draws;
  if (plan->entropy_slot < 0) return;
  uint64_t bits = 0;
  if (getentropy(&bits, sizeof bits)) bits = (uint64_t)clock() * 0x9e3779b97f4a7c15;
  sizes[plan->entropy_slot] = (bits >> 2) + 1;
}

static int bad_value(const char* message, int64_t value, int64_t high, tvmsched_error* error) {
  char text[sizeof error->message];
  size_t length = 0;
  for (; *message && length < sizeof text - 24; message++) {
    if (*message == 1 || *message == 2)
      length += snprintf(text + length, 24, "%" PRId64, *message == 1 ? value : high + 1);
    else
      text[length++] = *message;
  }
  return fail(error, TVMSCHED_BAD_VALUE, "%.*s", (int)length, text);
}

int execute(Worker* worker, tvmsched_error* error) {
  const Plan* plan = worker->plan;
  int64_t *values = worker->values, *bases = worker->bases, size;
  int64_t used = values[plan->arena_value], stride = values[plan->scratch_value];
  if (__builtin_mul_overflow(stride, worker->threads, &size) ||
      __builtin_add_overflow(size, used, &size) || !reserve(&worker->arena, size, 0))
    return fail(error, TVMSCHED_NO_MEMORY, "there is no room for the activations: use smaller inputs");
  bases[SIZES_BASE] = (int64_t)worker->sizes;
  bases[VALUES_BASE] = (int64_t)values;
  bases[ARENA_BASE] = (int64_t)worker->arena.data;
  bases[CONSTANTS_BASE] = (int64_t)constants;
  int first = FIRST_ARRAY + model.signature.input_count + model.signature.state_count;
  for (int i = 0; i < plan->check_count; i++)
    bases[first + plan->result_count + i] = (int64_t)(worker->checked + i);
  draw(plan, worker->sizes);
  run_on_pool(worker->pool, values[plan->nanoseconds_value] <= SMALL_NS, worker->rows,
              plan->launch_count, bases, worker->arena.data + used, stride);
  for (int i = 0; i < plan->check_count; i++) {
    Check check = plan->checks[i];
    int64_t value = worker->checked[i];
    if (value < values[check.low_value] || value > values[check.high_value])
      return bad_value(check.message, value, values[check.high_value], error);
  }
  return 0;
}
