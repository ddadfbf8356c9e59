/* This file has the library's public functions, and keeps state as model/session.py does. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* A call never writes over a state's value: it appends to it, or fills the spare memory. */
typedef struct {
  bool is_set;
  int64_t shape[TVMSCHED_MOST_AXES]; /* This is in the order that the model declares. */
  Block memory, spare;
} Slot;

typedef struct PUBLIC(session) {
  int threads;
  pthread_mutex_t lock;
  Slot slots[];
} Session;

#define INPUTS model.signature.input_count
#define STATES model.signature.state_count
#define TRY(action) do { int code = (action); if (code) return code; } while (0)

static int no_memory(tvmsched_error* error) {
  return fail(error, TVMSCHED_NO_MEMORY, "there is no memory left");
}

static int is_null(tvmsched_error* error) {
  return fail(error, TVMSCHED_BAD_ARGUMENT, "the session or an array of tensors is NULL");
}

const tvmsched_signature* PUBLIC(signature)(void) { return &model.signature; }

int PUBLIC(open_session)(Session** session, int threads, tvmsched_error* error) {
  if (!session) return is_null(error);
  *session = NULL;
  const char* missing = missing_feature();
  if (missing)
    return fail(error, TVMSCHED_UNSUPPORTED_CPU,
                "the model was compiled for %s, but this CPU lacks %s: export it again with "
                "TVMSCHED_CPU_ISA set to a lesser instruction set", model.instruction_set, missing);
  if (threads < 0 || threads > MOST_THREADS)
    return fail(error, TVMSCHED_BAD_ARGUMENT, "threads must be 0 to %d, not %d", MOST_THREADS, threads);
  if (!(*session = calloc(1, sizeof(Session) + STATES * sizeof(Slot)))) return no_memory(error);
  (*session)->threads = threads ? threads : usable_cores(true);
  pthread_mutex_init(&(*session)->lock, NULL);
  count_session(1);
  return 0;
}

void PUBLIC(reset_state)(Session* session) {
  if (!session) return;
  pthread_mutex_lock(&session->lock);
  for (Slot* slot = session->slots; slot < session->slots + STATES; slot++)
    slot->is_set = false, release(&slot->memory), release(&slot->spare);
  pthread_mutex_unlock(&session->lock);
}

void PUBLIC(close_session)(Session* session) {
  if (!session) return;
  PUBLIC(reset_state)(session);
  pthread_mutex_destroy(&session->lock);
  free(session);
  count_session(-1);
}

/* Check a call's inputs, give a shape to the states that have none, and choose the plan. */
static int choose(Session* session, Worker* worker, const tvmsched_tensor* inputs, bool with_data,
                  tvmsched_error* error) {
  int count = 0;
  for (int i = 0; i < INPUTS + STATES; count += spec_of(i++)->rank) {
    if (i < INPUTS) {
      TRY(check_tensor(i, inputs + i, with_data, error));
      reorder_shape(i, true, worker->asked + count, inputs[i].shape);
      continue;
    }
    Slot* slot = session->slots + (i - INPUTS);
    for (int j = 0; !slot->is_set && j < spec_of(i)->rank; j++) {
      Axis axis = model.operands[i].axes[j];
      slot->shape[j] = axis.first_from < 0 ? axis.first : worker->asked[axis.first_from];
    }
    TRY(check_shape(i, slot->shape, error));
    reorder_shape(i, true, worker->asked + count, slot->shape);
  }
  return prepare(worker, count, error);
}

static void shape_of(const Worker* worker, const Result* result, int64_t* shape) {
  for (int i = 0; i < result->rank; i++) shape[i] = worker->values[result->shape_values[i]];
}

static void describe(const Worker* worker, tvmsched_tensor* outputs, bool with_bytes) {
  const tvmsched_spec* spec = model.signature.outputs;
  for (int i = 0; i < worker->plan->result_count; i++) {
    const Result* result = worker->plan->results + i;
    if (result->state >= 0) continue;
    outputs->dtype = spec++->dtype;
    outputs->rank = result->rank;
    if (with_bytes) outputs->bytes = worker->values[result->bytes_value];
    shape_of(worker, result, outputs++->shape);
  }
}

static bool overlap(int64_t a, int64_t a_bytes, int64_t b, int64_t b_bytes) {
  return a_bytes && b_bytes && a < b + b_bytes && b < a + a_bytes;
}

/* Refuse an output whose memory is also an input's, or an earlier output's. */
static int check_apart(const Worker* worker, const tvmsched_tensor* inputs, int position,
                       const char* name, tvmsched_error* error) {
  const int64_t *arrays = worker->bases + FIRST_ARRAY, *made = arrays + INPUTS + STATES;
  const Result* results = worker->plan->results;
  int64_t bytes = worker->values[results[position].bytes_value];
  bool clashes = false;
  for (int i = 0; i < INPUTS; i++)
    clashes |= overlap(made[position], bytes, arrays[i], bytes_of(i, inputs[i].shape));
  for (int i = 0; i < position; i++)
    clashes |= overlap(made[position], bytes, made[i], worker->values[results[i].bytes_value]);
  if (!clashes) return 0;
  return fail(error, TVMSCHED_BAD_ARGUMENT, "'%s' overlaps another tensor: give it memory of its own", name);
}

/* Give the plan its arrays. */
static int bind(Session* session, Worker* worker, const tvmsched_tensor* inputs,
                const tvmsched_tensor* outputs, tvmsched_error* error) {
  int64_t *arrays = worker->bases + FIRST_ARRAY, *made = arrays + INPUTS + STATES;
  for (int i = 0; i < INPUTS; i++) arrays[i] = (int64_t)inputs[i].data;
  const tvmsched_spec* spec = model.signature.outputs;
  for (int i = 0; i < worker->plan->result_count; i++) {
    Result result = worker->plan->results[i];
    int64_t bytes = worker->values[result.bytes_value];
    if (result.state < 0) {
      TRY(check_room(spec, outputs, bytes, error));
      made[i] = (int64_t)outputs++->data;
      TRY(check_apart(worker, inputs, i, spec++->name, error));
      continue;
    }
    Slot* slot = session->slots + result.state;
    int64_t old = bytes_of(INPUTS + result.state, slot->shape);
    if (!slot->is_set) {
      if (!reserve(&slot->memory, old, 0)) return no_memory(error);
      memset(slot->memory.data, 0, old);
    }
    Block* target = result.extends ? &slot->memory : &slot->spare;
    if (!reserve(target, bytes, result.extends ? old : 0)) return no_memory(error);
    arrays[INPUTS + result.state] = (int64_t)slot->memory.data;
    made[i] = (int64_t)target->data;
  }
  return 0;
}

static void advance(Session* session, const Worker* worker) {
  for (int i = 0; i < worker->plan->result_count; i++) {
    const Result* result = worker->plan->results + i;
    if (result->state < 0) continue;
    Slot* slot = session->slots + result->state;
    int64_t stored[TVMSCHED_MOST_AXES];
    shape_of(worker, result, stored);
    reorder_shape(INPUTS + result->state, false, slot->shape, stored);
    Block old = slot->memory;
    if (!result->extends) slot->memory = slot->spare, slot->spare = old;
    slot->is_set = true;
  }
}

static int step(Session* session, Worker* worker, const tvmsched_tensor* inputs,
                tvmsched_tensor* outputs, bool runs, tvmsched_error* error) {
  TRY(choose(session, worker, inputs, runs, error));
  if (runs) {
    TRY(bind(session, worker, inputs, outputs, error));
    TRY(execute(worker, error));
    advance(session, worker);
  }
  describe(worker, outputs, !runs);
  return 0;
}

static int call(Session* session, const tvmsched_tensor* inputs, tvmsched_tensor* outputs,
                bool runs, tvmsched_error* error) {
  if (!session || (INPUTS && !inputs) || (model.signature.output_count && !outputs))
    return is_null(error);
  if (STATES) pthread_mutex_lock(&session->lock);
  Worker* worker = borrow_worker(session->threads);
  int code = worker ? step(session, worker, inputs, outputs, runs, error) : no_memory(error);
  if (worker) return_worker(worker);
  if (STATES) pthread_mutex_unlock(&session->lock);
  return code;
}

int PUBLIC(output_shapes)(Session* session, const tvmsched_tensor* inputs, tvmsched_tensor* outputs,
                          tvmsched_error* error) {
  return call(session, inputs, outputs, false, error);
}

int PUBLIC(run)(Session* session, const tvmsched_tensor* inputs, tvmsched_tensor* outputs,
                tvmsched_error* error) {
  return call(session, inputs, outputs, true, error);
}

static int read_state(Slot* slot, int operand, tvmsched_tensor* state, tvmsched_error* error) {
  const tvmsched_spec* spec = spec_of(operand);
  if (!slot->is_set)
    return fail(error, TVMSCHED_BAD_ARGUMENT, "'%s' has no value until the first call", spec->name);
  int64_t bytes = bytes_of(operand, slot->shape);
  if (state->data) {
    TRY(check_room(spec, state, bytes, error));
    reorder_data(operand, false, slot->shape, state->data, slot->memory.data);
  } else {
    state->bytes = bytes;
  }
  state->dtype = spec->dtype, state->rank = spec->rank;
  memcpy(state->shape, slot->shape, sizeof slot->shape);
  return 0;
}

static int write_state(Slot* slot, int operand, tvmsched_tensor* state, tvmsched_error* error) {
  TRY(check_tensor(operand, state, true, error));
  Block block = {0};
  if (!reserve(&block, bytes_of(operand, state->shape), 0)) return no_memory(error);
  reorder_data(operand, true, state->shape, block.data, state->data);
  release(&slot->memory);
  slot->memory = block, slot->is_set = true;
  memcpy(slot->shape, state->shape, state->rank * sizeof(int64_t));
  return 0;
}

static int with_slot(Session* session, int index, tvmsched_tensor* state, tvmsched_error* error,
                     int (*action)(Slot*, int, tvmsched_tensor*, tvmsched_error*)) {
  if (!session || !state) return is_null(error);
  if (index < 0 || index >= STATES)
    return fail(error, TVMSCHED_BAD_ARGUMENT, "there is no state %d: the model has %d", index, STATES);
  pthread_mutex_lock(&session->lock);
  int code = action(session->slots + index, INPUTS + index, state, error);
  pthread_mutex_unlock(&session->lock);
  return code;
}

int PUBLIC(get_state)(Session* session, int index, tvmsched_tensor* state, tvmsched_error* error) {
  return with_slot(session, index, state, error, read_state);
}

int PUBLIC(set_state)(Session* session, int index, const tvmsched_tensor* state,
                      tvmsched_error* error) {
  return with_slot(session, index, (tvmsched_tensor*)state, error, write_state);
}
