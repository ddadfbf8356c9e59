/* This declares the tables that tables.py writes, and what the library's files have in common. */
#include <pthread.h>
#include <stdbool.h>

#include "model.h"
#include "settings.h"

#pragma GCC visibility push(hidden)

/* Generated code follows TVM's convention, in which each argument is a type and a value. */
typedef struct { int32_t type, padding; int64_t value; } Any;
typedef int32_t Kernel(void* self, const Any* arguments, int32_t count, Any* result);

/* A call does a plan's operations in order. Their operands, and the fields below that are called
 * values, are positions among the results. */
typedef struct { int code; int64_t a; int b; } Operation;
typedef struct { int base, offset_value; } Argument;
/* A marker has no kernel, and its last field is the row to jump past. */
typedef struct { Kernel* kernel; int marker, first_argument, tasks_value; } Launch;
/* A result is the next output, or else that state. If it extends the state, it starts with it. */
typedef struct {
  int state, extends, bytes_value, rank, shape_values[TVMSCHED_MOST_AXES];
} Result;
/* In the message, \1 stands for the hidden result, and \2 for one more than the highest. */
typedef struct { int low_value, high_value; const char* message; } Check;

typedef struct {
  int operation_count; const Operation* operations;
  int serves_value, arena_value, scratch_value, nanoseconds_value;
  int size_count; const int* size_values;
  int entropy_slot, draw_slot;
  int launch_count; const Launch* launches;
  int argument_count; const Argument* arguments;
  int result_count; const Result* results;
  int check_count; const Check* checks;
} Plan;

/* A fixed axis has no name. A state's starts as that one of the inputs' sizes, or else so long. */
typedef struct { const char* name; int64_t least, most, step; int first_from; int64_t first; } Axis;
/* An operand is an input or a state, and is stored with the axis `front` moved before the others. */
typedef struct { int element_bytes, front; const Axis* axes; } Operand;

typedef struct {
  tvmsched_signature signature;
  const Operand* operands;
  int plan_count; const Plan* plans;
  const char* instruction_set;
  int feature_count; const char* const* features;
} Model;

extern const Model model;

/* memory.c */
typedef struct { char* data; size_t size; } Block;
/* Make a block at least this large. If it moves, its first `kept` bytes move too. */
bool reserve(Block* block, size_t size, size_t kept);
void release(Block* block);
extern const char* const constants;
Kernel copy_bytes;

/* cpu.c */
const char* missing_feature(void);
int usable_cores(bool physical);

/* pool.c */
typedef struct Pool Pool;
Pool* start_pool(int threads);
void stop_pool(Pool* pool);
void run_on_pool(Pool* pool, bool alone, const int64_t* rows, int count, const int64_t* bases,
                 char* scratch, int64_t stride);
void forget_demand(void);

/* worker.c: a worker has the threads and the memory of one call in flight. */
typedef struct Worker {
  struct Worker* next;
  int threads;
  Pool* pool;
  Block arena, words;
  const Plan* plan;
  /* `given` has the sizes that `plan` was chosen for, and `asked` those of the call at hand. */
  int64_t *asked, *given, *values, *sizes, *arguments, *rows, *bases, *checked;
} Worker;
void count_session(int change);
Worker* borrow_worker(int threads);
void return_worker(Worker* worker);
/* Choose the plan for the sizes that are asked, of which there are so many. */
int prepare(Worker* worker, int count, tvmsched_error* error);
/* Run it, once the bases of its inputs and results are set. */
int execute(Worker* worker, tvmsched_error* error);

/* tensors.c */
__attribute__((format(printf, 3, 4))) int fail(tvmsched_error* error, int code, const char* form, ...);
const tvmsched_spec* spec_of(int operand);
int check_shape(int operand, const int64_t* shape, tvmsched_error* error);
int check_tensor(int operand, const tvmsched_tensor* tensor, bool with_data, tvmsched_error* error);
int check_room(const tvmsched_spec* spec, const tvmsched_tensor* tensor, int64_t bytes,
               tvmsched_error* error);
int64_t bytes_of(int operand, const int64_t* shape);
/* These two go to the order that an operand is stored in if `inward`, and else back from it. */
void reorder_shape(int operand, bool inward, int64_t* target, const int64_t* source);
void reorder_data(int operand, bool inward, const int64_t* shape, char* target, const char* source);

#pragma GCC visibility pop
