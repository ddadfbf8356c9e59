/* This file checks a caller's tensors, and converts state to and from the order it is stored in. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

int fail(tvmsched_error* error, int code, const char* form, ...) {
  if (!error) return code;
  va_list arguments;
  va_start(arguments, form);
  vsnprintf(error->message, sizeof error->message, form, arguments);
  va_end(arguments);
  return error->code = code;
}

const tvmsched_spec* spec_of(int operand) {
  int inputs = model.signature.input_count;
  return operand < inputs ? model.signature.inputs + operand
                          : model.signature.states + (operand - inputs);
}

int64_t bytes_of(int operand, const int64_t* shape) {
  int64_t bytes = model.operands[operand].element_bytes;
  for (int i = 0; i < spec_of(operand)->rank; i++)
    if (__builtin_mul_overflow(bytes, shape[i], &bytes)) bytes = INT64_MAX;
  return bytes;
}

int check_shape(int operand, const int64_t* shape, tvmsched_error* error) {
  const tvmsched_spec* spec = spec_of(operand);
  for (int i = 0; i < spec->rank; i++) {
    Axis axis = model.operands[operand].axes[i];
    int64_t size = shape[i];
    if (size >= axis.least && size <= axis.most && (size - axis.least) % axis.step == 0) continue;
    if (!axis.name)
      return fail(error, TVMSCHED_BAD_ARGUMENT,
                  "'%s' has size %" PRId64 " along axis %d, but the model takes %" PRId64,
                  spec->name, size, i, axis.least);
    return fail(error, TVMSCHED_OUT_OF_BOUNDS,
                "'%s' has %s = %" PRId64 ", but the library takes %" PRId64 " to %" PRId64
                " in steps of %" PRId64 ": export it with other bounds%s",
                spec->name, axis.name, size, axis.least, axis.most, axis.step,
                operand < model.signature.input_count ? "" : ", or reset the state");
  }
  return 0;
}

int check_room(const tvmsched_spec* spec, const tvmsched_tensor* tensor, int64_t bytes,
               tvmsched_error* error) {
  if (tensor->dtype && strcmp(tensor->dtype, spec->dtype))
    return fail(error, TVMSCHED_BAD_ARGUMENT, "'%s' is given as %s, but in the model it is %s",
                spec->name, tensor->dtype, spec->dtype);
  size_t room = tensor->data ? tensor->bytes : 0;
  if ((uint64_t)bytes > room)
    return fail(error, TVMSCHED_BAD_ARGUMENT, "'%s' needs %" PRId64 " bytes, but its data has %zu",
                spec->name, bytes, room);
  return 0;
}

int check_tensor(int operand, const tvmsched_tensor* tensor, bool with_data, tvmsched_error* error) {
  const tvmsched_spec* spec = spec_of(operand);
  if (!tensor->dtype)
    return fail(error, TVMSCHED_BAD_ARGUMENT, "'%s' has no dtype: set it to \"%s\"", spec->name,
                spec->dtype);
  if (tensor->rank != spec->rank)
    return fail(error, TVMSCHED_BAD_ARGUMENT, "'%s' has rank %d, but the model takes rank %d",
                spec->name, tensor->rank, spec->rank);
  int code = check_shape(operand, tensor->shape, error);
  if (code) return code;
  return check_room(spec, tensor, with_data ? bytes_of(operand, tensor->shape) : 0, error);
}

void reorder_shape(int operand, bool inward, int64_t* target, const int64_t* source) {
  int front = model.operands[operand].front;
  for (int i = 0; i < spec_of(operand)->rank; i++) {
    int stored = i == front ? 0 : i + (i < front);
    target[inward ? stored : i] = source[inward ? i : stored];
  }
}

void reorder_data(int operand, bool inward, const int64_t* shape, char* target, const char* source) {
  int front = model.operands[operand].front;
  int64_t bytes = bytes_of(operand, shape), outer = 1, rows = front ? shape[front] : 1;
  if (!bytes) return;
  for (int i = 0; i < front; i++) outer *= shape[i];
  int64_t run = bytes / outer / rows;
  for (int64_t i = 0; i < outer; i++) {
    for (int64_t j = 0; j < rows; j++) {
      int64_t declared = (i * rows + j) * run, stored = (j * outer + i) * run;
      memcpy(target + (inward ? stored : declared), source + (inward ? declared : stored), run);
    }
  }
}
