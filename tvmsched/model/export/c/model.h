/* tvmsched wrote this header, for the library beside it.
 *
 * $about
 */
#ifndef TVMSCHED_MODEL_${name}_H
#define TVMSCHED_MODEL_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* All models share these types. */
#ifndef TVMSCHED_MOST_AXES
#define TVMSCHED_MOST_AXES $most_axes

/* A function that can fail returns one of these. */
enum {
  TVMSCHED_OK = 0,
  TVMSCHED_BAD_ARGUMENT = 1,  /* A pointer, a type or a shape is wrong, or an output is too small. */
  TVMSCHED_OUT_OF_BOUNDS = 2, /* The library has no code for these sizes. */
  TVMSCHED_BAD_VALUE = 3,     /* An input's values are wrong, as when an index is out of range. */
  TVMSCHED_NO_MEMORY = 4,
  TVMSCHED_UNSUPPORTED_CPU = 5
};

/* After a failure this has the code and a message. Pass NULL to do without them. */
typedef struct tvmsched_error {
  int code;
  char message[508];
} tvmsched_error;

/* A tensor is dense and row-major, in memory that the caller owns. It needs no alignment. */
typedef struct tvmsched_tensor {
  void* data;
  size_t bytes;      /* There are this many at `data`. */
  const char* dtype; /* This is NumPy's name, such as "float32" or "int64". */
  int rank;
  int64_t shape[TVMSCHED_MOST_AXES];
} tvmsched_tensor;

/* This describes an input, an output or a state. A rank or a size that varies is -1. */
typedef struct tvmsched_spec {
  const char* name;
  const char* dtype;
  int rank;
  int64_t shape[TVMSCHED_MOST_AXES];
} tvmsched_spec;

typedef struct tvmsched_signature {
  int input_count;
  const tvmsched_spec* inputs;
  int output_count;
  const tvmsched_spec* outputs;
  int state_count;
  const tvmsched_spec* states;
} tvmsched_signature;
#endif

enum { ${name}_INPUTS = $inputs, ${name}_OUTPUTS = $outputs, ${name}_STATES = $states };

/* Any threads may call a session at once. If the model has state, their calls take turns.
 * Sessions share the weights, and each has state of its own. */
typedef struct ${name}_session ${name}_session;

const tvmsched_signature* ${name}_signature(void);

/* Check the CPU, and start a session whose calls use so many threads, or with 0, one a core. */
int ${name}_open_session(${name}_session** session, int threads, tvmsched_error* error);

/* End a session that no call is using. After the last, the library has no threads or memory. */
void ${name}_close_session(${name}_session* session);

/* Set each output's dtype, rank, shape and bytes to what a call on these inputs would give. */
int ${name}_output_shapes(${name}_session* session, const tvmsched_tensor* inputs,
    tvmsched_tensor* outputs, tvmsched_error* error);

/* Run the model. Each output needs `data` with enough `bytes`, and a dtype that is right or NULL.
 * Its dtype, rank and shape are set. After a failure, the state is as it was. */
int ${name}_run(${name}_session* session, const tvmsched_tensor* inputs,
    tvmsched_tensor* outputs, tvmsched_error* error);

/* Go back to the first state, which is zeros, and is empty along an axis that grows. */
void ${name}_reset_state(${name}_session* session);

/* Copy a state out, as `run` does an output. With no `data`, set only its shape and bytes. */
int ${name}_get_state(${name}_session* session, int index, tvmsched_tensor* state,
    tvmsched_error* error);

int ${name}_set_state(${name}_session* session, int index, const tvmsched_tensor* state,
    tvmsched_error* error);

#ifdef __cplusplus
}
#endif
#endif
